# Values for the Coder chart: the node's cache, with no privileges. Install the providerfs chart first, with its CSI driver.
coder:
  env:
    - {name: CODER_CACHE_DIRECTORY, value: /coder-cache}
    # Keep this equal to the number of links below.
    - {name: CODER_PROVISIONER_DAEMONS, value: "3"}
    # Coder shows every line of standard error as an error, so the wrapper writes there only when it fails.
    - {name: PROVIDERFS_LOG, value: error}
    # For the mirrors of git modules and the record of inits.
    - {name: PROVIDERFS_STORE, value: /coder-cache/providerfs}
    # The wrapper's directory, and then the image's own PATH.
    - {name: PATH, value: "/providerfs/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt"}

  initContainers:
    # Coder chooses a cache path for each provisioner, so each becomes a link to the one mount.
    - name: providerfs-links
      image: busybox:1.37
      command:
        - sh
        - -ec
        - |
          for n in 0 1 2; do
            mkdir -p /coder-cache/provisioner-$n
            ln -sfn /providerfs/cache /coder-cache/provisioner-$n/tf
          done
      securityContext:
        runAsUser: 1000
        runAsGroup: 1000
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: coder-cache, mountPath: /coder-cache}

  volumeMounts:
    - {name: coder-cache, mountPath: /coder-cache}
    - {name: providerfs, mountPath: /providerfs, mountPropagation: HostToContainer}

  volumes:
    # For the mirrors to outlive the pod, give a persistentVolumeClaim that uid 1000 may write to.
    - {name: coder-cache, emptyDir: {}}
    - {name: providerfs, csi: {driver: providerfs}}
