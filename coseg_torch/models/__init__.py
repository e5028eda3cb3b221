"""Pretrained and handcrafted networks behind small protocols."""
