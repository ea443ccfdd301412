"""A plan as manifests for Google Kubernetes Engine. All of it is pure."""
