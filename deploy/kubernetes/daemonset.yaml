apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: rolloutd
  namespace: rolloutd
  labels:
    app.kubernetes.io/name: rolloutd
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: rolloutd
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # A spool has one daemon at a time, so the old pod goes before the new one comes.
      maxSurge: 0
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: rolloutd
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9733"
    spec:
      priorityClassName: rolloutd
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Time to publish the open files. What is left stays in the spool for the node's next pod.
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsUser: 9733
        runAsGroup: 9733
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        # The kubelet makes host folders as root, and fsGroup does not apply to them.
        - name: folders
          image: rolloutd:local
          imagePullPolicy: IfNotPresent
          command:
            - sh
            - -ec
            - |
              install -d -o 9733 -g 9733 -m 0755 /run/rolloutd
              install -d -o 9733 -g 9733 -m 0700 /var/lib/rolloutd
          securityContext:
            runAsUser: 0
            runAsNonRoot: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [CHOWN, FOWNER, DAC_OVERRIDE]
          volumeMounts:
            - {name: socket, mountPath: /run/rolloutd}
            - {name: state, mountPath: /var/lib/rolloutd}
      containers:
        - name: rolloutd
          image: rolloutd:local
          imagePullPolicy: IfNotPresent
          args: [serve, --config, /etc/rolloutd/rolloutd.yaml]
          envFrom:
            - secretRef:
                name: rolloutd
          ports:
            - {name: metrics, containerPort: 9733}
          # /healthz answers during recovery too, so a long one is not cut short.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: socket, mountPath: /run/rolloutd}
            - {name: state, mountPath: /var/lib/rolloutd}
            - {name: config, mountPath: /etc/rolloutd, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: socket
          hostPath: {path: /run/rolloutd, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/rolloutd, type: DirectoryOrCreate}
        - name: config
          configMap: {name: rolloutd}
        - name: tmp
          emptyDir: {}
