"""Which pixels show a category: the energy on superpixels, its minimum cut, and boundary refinement."""
