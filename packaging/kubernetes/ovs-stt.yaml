# Speeds up the VXLAN or Geneve overlay of a cluster. Edit the two lines marked EDIT, then `kubectl apply -f` this.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ovs-stt
  namespace: kube-system
  labels:
    app.kubernetes.io/name: ovs-stt
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: ovs-stt
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # A node has room for one daemon. While it has none, the overlay carries its traffic as before.
      maxSurge: 0
      maxUnavailable: 25%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ovs-stt
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9471"
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: ovs-stt
          image: localhost/ovs-stt:VERSION # EDIT: where you pushed the image
          args:
            - run
            - --accelerate=192.0.2.0/24 # EDIT: the nodes' own network, not the pods'
            - --no-relay
            - --metrics=[$(NODE_IP)]:9471
          env:
            - name: NODE_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
          ports:
            - name: metrics
              containerPort: 9471
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [BPF, NET_ADMIN, NET_RAW, PERFMON]
            seccompProfile:
              type: RuntimeDefault
          # No limit: the kernel's tables count as the pod's memory, and grow with the node's CPUs.
          resources:
            requests:
              cpu: 10m
              memory: 96Mi
          startupProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
          # Fails while `ovs-stt show` lists a fault.
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 10
          # So that `kubectl describe pod` says why a node cannot run it.
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: run
              mountPath: /run/ovs-stt
      volumes:
        - name: run
          emptyDir:
            medium: Memory
            sizeLimit: 1Mi
