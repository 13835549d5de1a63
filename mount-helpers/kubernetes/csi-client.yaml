# A pod that uses its node's cache through the chart's CSI driver. It passes Pod Security `restricted`.
apiVersion: v1
kind: Pod
metadata:
  name: terraform
spec:
  securityContext: {runAsUser: 1000, runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: app
      image: hashicorp/terraform:1.15.5
      command: [sh, -c, "trap exit TERM; sleep infinity & wait"]
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      env:
        - {name: TF_PLUGIN_CACHE_DIR, value: /providerfs/cache}
        # The wrapper's directory, and then the image's own PATH.
        - {name: PATH, value: "/providerfs/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
      volumeMounts:
        # Without the propagation, or with a subPath, the app would not see a new mount.
        - {name: providerfs, mountPath: /providerfs, mountPropagation: HostToContainer}
  volumes:
    - name: providerfs
      csi:
        driver: providerfs
        # With true, the kernel keeps the cache read-only for this pod.
        readOnly: false
        # Name only clients that the image has, such as "terraform,tofu".
        volumeAttributes: {clients: terraform}
