"""Published image networks, up to their last feature map."""
