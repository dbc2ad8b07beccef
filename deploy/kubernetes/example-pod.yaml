# A rollout pod that records through its node's daemon. Yours needs the same group, volume and mount.
apiVersion: v1
kind: Pod
metadata:
  name: cartpole
  namespace: rolloutd
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  securityContext:
    runAsUser: 1000
    runAsGroup: 1000
    runAsNonRoot: true
    # The socket's group.
    supplementalGroups: [9733]
    seccompProfile:
      type: RuntimeDefault
  containers:
    - name: rollouts
      # Any image that has rolloutd installed.
      image: rolloutd:local
      imagePullPolicy: IfNotPresent
      command:
        - python
        - -c
        - |
          import gymnasium
          import rolloutd

          # Long enough to wait through a replacement of the daemon's pod.
          env = rolloutd.record(gymnasium.make("CartPole-v1"), "cartpole", timeout=300)
          env.reset(seed=0)
          for _ in range(1000):
              _, _, terminated, truncated, _ = env.step(env.action_space.sample())
              if terminated or truncated:
                  env.reset()
          env.close()
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
      volumeMounts:
        # The folder and not the socket, which each start of the daemon makes anew.
        - {name: rolloutd, mountPath: /run/rolloutd, readOnly: true}
  volumes:
    - name: rolloutd
      hostPath: {path: /run/rolloutd, type: DirectoryOrCreate}
