"""A trained model in use: its folder, loading, the gallery, export and import."""
