"""What encoders and scorers are built from: layers, and summaries with a closed form."""
