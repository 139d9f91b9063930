"""Images, pairs, captions and field files for registration and augmentation."""
