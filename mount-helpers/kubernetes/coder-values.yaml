# Values for the Coder chart. Install the providerfs chart first: this uses the node's cache.
coder:
  env:
    - {name: CODER_CACHE_DIRECTORY, value: /coder-cache}
    # Keep this equal to the number of links below.
    - {name: CODER_PROVISIONER_DAEMONS, value: "3"}
    # The wrapper's directory, and then the image's own PATH.
    - {name: PATH, value: "/coder-cache/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt"}

  initContainers:
    - name: providerfs-wrapper
      image: providerfs:0.1.0
      args: [wrap, /coder-cache/bin, --copy, --name=terraform]
      securityContext: &confined {runAsUser: 1000, runAsGroup: 1000, allowPrivilegeEscalation: false}
      volumeMounts:
        - {name: coder-cache, mountPath: /coder-cache}
    # Coder chooses a cache path for each provisioner, so each becomes a link to the one mount.
    - name: providerfs-links
      image: busybox:1.37
      command:
        - sh
        - -ec
        - |
          until test -e /providerfs/cache/.providerfs-status; do sleep 1; done
          for n in 0 1 2; do
            mkdir -p /coder-cache/provisioner-$n
            ln -sfn /providerfs/cache /coder-cache/provisioner-$n/tf
          done
      securityContext: *confined
      volumeMounts: &mounts
        - {name: coder-cache, mountPath: /coder-cache}
        - {name: providerfs, mountPath: /providerfs, mountPropagation: HostToContainer}

  volumeMounts: *mounts

  volumes:
    - {name: coder-cache, emptyDir: {}}
    - {name: providerfs, hostPath: {path: /var/lib/providerfs/shared, type: DirectoryOrCreate}}
