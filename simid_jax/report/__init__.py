"""Tables and plots. Matplotlib loads only when a plot is drawn."""
