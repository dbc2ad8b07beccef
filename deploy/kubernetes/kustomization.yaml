apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: rolloutd

resources:
  - namespace.yaml
  - priorityclass.yaml
  - daemonset.yaml

# The map's name gets a hash of the file, so a change to the configuration rolls the pods.
configMapGenerator:
  - name: rolloutd
    files: [rolloutd.yaml]

# Where you pushed the image that deploy/Dockerfile builds.
images:
  - name: rolloutd
    newName: rolloutd
    newTag: local
