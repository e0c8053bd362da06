"""WiDFF-ID, reconstructed from SimID's description."""

from simid_jax.methods.classifier import Classifier, classifier_recipes


class WiDFFID(Classifier):
    """The 1-D DenseNet121 with a linear head and cross-entropy."""

    recipes = classifier_recipes("densenet121")
