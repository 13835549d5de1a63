# Values for the Atlantis chart: the node's cache, with no privileges. Install the providerfs chart first, with its CSI driver.
environment:
  TF_PLUGIN_CACHE_DIR: /providerfs/cache
  # The wrapper's directory, and then the image's own PATH.
  PATH: /providerfs/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin

extraVolumeMounts:
  - {name: providerfs, mountPath: /providerfs, mountPropagation: HostToContainer}

extraVolumes:
  - name: providerfs
    csi:
      driver: providerfs
      # Name only clients that the app's image has. Add versioned ones, such as terraform1.9.8, if projects ask for them.
      volumeAttributes: {clients: "terraform,tofu"}
