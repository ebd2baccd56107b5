"""From a user's folder to arrays of faces, labels and regions."""
