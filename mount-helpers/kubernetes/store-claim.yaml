# A store that outlives its pod, as saved plans need: their working directories link into the cache.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: providerfs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 8Gi}
