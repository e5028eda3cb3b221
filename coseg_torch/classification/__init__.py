"""What a category is and which frames show it: pseudo-labels, Noisy-OR boosting and presence."""
