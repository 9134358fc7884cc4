"""matplotlib figures. None of this is imported until a plot is asked for."""
