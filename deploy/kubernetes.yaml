# A Bridge worker as a sidecar, for Kubernetes 1.29 or later. docs/deployment.md explains it.
apiVersion: v1
kind: Pod
metadata:
  name: inference
spec:
  securityContext:
    runAsUser: 1000
    runAsNonRoot: true
  volumes:
    - name: bridge
      emptyDir: {}
  initContainers:
    - name: bridge
      image: your-image  # the application's own, so that both have the same build of Bridge
      restartPolicy: Always  # makes it a sidecar, which starts first and stops last
      command: [bridge, serve, --capacity, 2GiB]
      env:
        - {name: BRIDGE_ENDPOINT, value: /run/bridge/main}
      volumeMounts:
        - {name: bridge, mountPath: /run/bridge}
      resources:
        limits: {memory: 3Gi}
      startupProbe:
        exec:
          command: [bridge, health]
        periodSeconds: 1
        timeoutSeconds: 5
        failureThreshold: 60
      # A restart by Kubernetes loses the handles, so this gives the supervisor time to act first.
      livenessProbe:
        exec:
          command: [bridge, health, --timeout-s, "5"]
        periodSeconds: 30
        timeoutSeconds: 10
        failureThreshold: 4
  containers:
    - name: application
      image: your-image
      env:
        - {name: BRIDGE_ENDPOINT, value: /run/bridge/main}
        - {name: BRIDGE_WAIT_S, value: "30"}
      volumeMounts:
        - {name: bridge, mountPath: /run/bridge}
      resources:
        limits: {memory: 6Gi}  # its own needs, and the whole capacity
