"""A package, so that pytest keeps it off sys.path, where its folders would pass for modules."""
