"""Sessions that are recorded in a Kubernetes cluster, where any runner can find them."""
