"""Label-independent features: shots, superpixels, motion, patch descriptors and saliency.

Shapes use T for frames, S for superpixels per frame, K for keyframes and C for channels. Normalized coordinates are
fractions of the frame's width and height.
"""
