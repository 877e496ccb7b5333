# A pod whose job is watched from a container beside it, which outlives the job's kill for memory.
# Put in your own image, command and limit, and a part of that command after --name.
apiVersion: v1
kind: Pod
metadata:
  name: job
spec:
  shareProcessNamespace: true
  containers:
    - name: app
      image: YOUR_IMAGE
      command: [python3, /job.py]
      resources:
        limits: {memory: 200Mi}
    - name: memattach
      image: MEMATTACH_IMAGE
      args: [watch, --name, job.py, --follow]
      # Each life of the job gets a folder here. `kubectl cp -c memattach job:/captures .` fetches them.
      workingDir: /captures
      volumeMounts:
        - {name: captures, mountPath: /captures}
      securityContext:
        capabilities: {add: [SYS_PTRACE]}
      resources:
        requests: {memory: 128Mi}
        limits: {memory: 1Gi}
  volumes:
    # It lasts as long as the pod. Use a persistent volume to keep the captures beyond that.
    - {name: captures, emptyDir: {}}
