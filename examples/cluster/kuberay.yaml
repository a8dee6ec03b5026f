# Usage, with the KubeRay operator installed: kubectl apply -f examples/cluster/kuberay.yaml
# It needs an image of yours with a clone at /sandgym, vLLM and sandgym[ray], and a ReadWriteMany claim named shared.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: sandgym
spec:
  entrypoint: >-
    sandgym train /sandgym/examples/cluster/train.yaml tasks=/shared/tasks --out /shared/runs/big --resume
  backoffLimit: 3  # each retry goes on from the last checkpoint
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {num-cpus: "0", num-gpus: "0"}  # its GPUs are vLLM's
      template:
        spec: &gpu-pod
          containers:
            - name: ray
              image: sandgym:latest
              resources: {limits: {nvidia.com/gpu: 8, cpu: 64, memory: 512Gi}}
              volumeMounts: &mounts [{name: shared, mountPath: /shared}]
          volumes: &volumes [{name: shared, persistentVolumeClaim: {claimName: shared}}]
    workerGroupSpecs:
      - groupName: learner
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec: *gpu-pod
      - groupName: sandboxes
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {resources: '"{\"sandboxes\": 4}"'}
        template:
          spec:
            containers:
              - name: ray
                image: sandgym:latest
                securityContext: {privileged: true}  # for the namespaces of `local`
                resources: {limits: {cpu: 64, memory: 256Gi}}
                volumeMounts: *mounts
            volumes: *volumes
