# The built-in system classes are no choice, since GKE refuses them outside kube-system unless a quota allows them.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: rolloutd
# The highest value that a class may have without being a system class.
value: 1000000000
description: Rollout pods depend on their node's rolloutd, so it must get room on a full node and be evicted after them.
