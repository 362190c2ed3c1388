"""The trainers, which fit hidden layers to their input. Each method has a file or folder."""
