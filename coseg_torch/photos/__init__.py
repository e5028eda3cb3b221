"""Co-segmentation of photo collections: dense matching, convex belief propagation and seed propagation."""
