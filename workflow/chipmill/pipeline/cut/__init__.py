"""The workers' tasks: decoding blocks, counting histograms, and cutting and compositing chips."""
