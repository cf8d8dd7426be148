"""Drop-ins for the loaders of other tools, one module for each tool."""
