# Values for the Atlantis chart: the node's cache, with no privileges. Install the providerfs chart first, with its CSI driver.

# The wrapper, and wrappers for the image's other versions, such as terraform1.9.8. Add any extraPath of your own after them.
extraPath: /providerfs/bin:/atlantis-data/bin/.providerfs

# /atlantis-data, here and above, is the chart's atlantisDataDirectory.
environment:
  TF_PLUGIN_CACHE_DIR: /providerfs/cache
  # Each version that Atlantis downloads to this directory is wrapped.
  PROVIDERFS_WATCH: /atlantis-data/bin
  # The mirrors of git modules and the record of inits then outlive the pod.
  PROVIDERFS_STORE: /atlantis-data/providerfs

extraVolumeMounts:
  - {name: providerfs, mountPath: /providerfs, mountPropagation: HostToContainer}

extraVolumes:
  - name: providerfs
    csi:
      driver: providerfs
      # Name only clients that the app's image has.
      volumeAttributes: {clients: "terraform,tofu"}
