"""The `simid` command, on absl flags. JAX loads only after the flags are parsed."""
