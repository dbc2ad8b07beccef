apiVersion: v1
kind: Namespace
metadata:
  name: rolloutd
  labels:
    # The stricter levels forbid hostPath volumes.
    pod-security.kubernetes.io/enforce: privileged
