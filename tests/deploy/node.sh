# shellcheck shell=bash
# A one-node cluster with no registry: its images are built here, and its pods can reach only this sandbox.

debian=$PROVIDERFS_TEST_TOOLS/debian
PATH=$debian/usr/bin:$debian/usr/sbin:$PATH

build_image() {
    local name=localhost/$1 buildah=("$PROVIDERFS_TEST_TOOLS"/buildah-*/bin/buildah --storage-driver vfs)
    shift
    echo '{"default":[{"type":"reject"}],"transports":{"containers-storage":{"":[{"type":"insecureAcceptAnything"}]}}}' >/tmp/policy
    CONTAINERS_HELPER_BINARY_DIR=$debian/usr/lib/podman "${buildah[@]}" bud --signature-policy /tmp/policy --isolation chroot \
        --network host --ulimit nofile=4096:4096 --ulimit nproc=4096:4096 --pull-never --tag "$name" "$@" >/var/log/buildah 2>&1 ||
        { tail -n 30 /var/log/buildah && false; }
    "${buildah[@]}" push --quiet --signature-policy /tmp/policy "$name" "docker-archive:/tmp/image.tar:$name"
    ctr --namespace k8s.io images import /tmp/image.tar >/dev/null
    rm /tmp/image.tar
}

# Copies programs to the same paths under a root, with the libraries that they load.
copy_with_libraries() {
    ldd "${@:2}" | grep -o '\s/[^ ]*' | sort -u | xargs cp --parents --dereference --target-directory "$1" "${@:2}"
}

# An image of a build that is there already, such as the debug one.
build_quick_image() {
    install -D "$PROVIDERFS_TEST_BINARY" /tmp/quick/root/bin/providerfs
    copy_with_libraries /tmp/quick/root "$PROVIDERFS_TEST_BINARY"
    { printf 'FROM scratch\nCOPY root /\n' && tail -n 2 mount-helpers/Containerfile; } >/tmp/quick/Containerfile
    build_image providerfs:0.2.0 /tmp/quick
}

# The Containerfile's first stage runs on this machine's own toolchain, bound into an empty image.
build_product_image() {
    mkdir -p /tmp/builder/root/{usr,etc,tmp} /tmp/cargo-{work,changes}
    mount -t overlay -o "lowerdir=$CARGO_HOME,upperdir=/tmp/cargo-changes,workdir=/tmp/cargo-work" none "$CARGO_HOME"
    for directory in bin lib lib64; do ln -s usr/$directory /tmp/builder/root/$directory; done
    cat >/tmp/builder/Containerfile <<END
FROM scratch
COPY root /
ENV PATH=$(rustc --print sysroot)/bin:/usr/bin CARGO_HOME=$CARGO_HOME CARGO_NET_OFFLINE=true CARGO_TARGET_DIR=/target
END
    build_image builder:1 /tmp/builder
    local path volumes=(--volume "$PROVIDERFS_TEST_TOOLS/static:/target")
    for path in /usr /etc/alternatives /etc/ssl "$(rustc --print sysroot)" "$CARGO_HOME"; do volumes+=(--volume "$path:$path"); done
    build_image providerfs:0.2.0 --build-arg BUILDER=localhost/builder:1 "${volumes[@]}" \
        --ignorefile mount-helpers/Containerfile.dockerignore --file mount-helpers/Containerfile .
}

# Busybox and real Terraform, which stand in for the app, and busybox alone as the pause image.
build_app_images() {
    local root=/tmp/app/root file
    mkdir -p $root/{bin,tmp,etc}
    chmod 1777 $root/tmp
    cp "$debian/bin/busybox" $root/bin
    for file in $("$debian/bin/busybox" --list | grep -vx busybox); do ln -s busybox "$root/bin/$file"; done
    printf 'FROM scratch\nCOPY root /\nENTRYPOINT ["/bin/sh", "-c", "trap exit TERM INT; sleep infinity & wait"]\n' >/tmp/app/Containerfile
    build_image pause:1 /tmp/app
    cp /usr/local/bin/{terraform,tflint,storm,load} $root/bin
    # Terraform needs no library, but it names the loader.
    cp --parents --dereference /lib64/ld-linux* $root
    # Atlantis's image has bash, which a client that is wrapped in place needs.
    copy_with_libraries $root /bin/bash
    # A wrapper that is not the static build needs its libraries here too.
    [[ -z $PROVIDERFS_TEST_BINARY ]] || copy_with_libraries $root "$PROVIDERFS_TEST_BINARY"
    cp /tmp/config/{ca.pem,terraformrc} $root/etc
    echo 'ENV PATH=/bin SSL_CERT_FILE=/etc/ca.pem TF_CLI_CONFIG_FILE=/etc/terraformrc' >>/tmp/app/Containerfile
    build_image terraform:1 /tmp/app
}

start_runtime() {
    mkdir /tmp/cni
    cat >/tmp/cni/lab.conf <<END
{"cniVersion": "0.4.0", "name": "lab", "type": "ptp",
 "ipam": {"type": "host-local", "subnet": "198.51.100.0/24", "routes": [{"dst": "192.0.2.1/32"}]}}
END
    cat >/tmp/containerd.toml <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs", "io.containerd.snapshotter.v1.btrfs",
  "io.containerd.snapshotter.v1.zfs", "io.containerd.snapshotter.v1.devmapper"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
cni = { bin_dir = "$debian/usr/lib/cni", conf_dir = "/tmp/cni" }
END
    containerd --config /tmp/containerd.toml >/var/log/containerd 2>&1 &
    eventually ctr version
}

# Its process id is left in /run/kubelet.pid.
start_kubelet() {
    kubelet --config=/tmp/kubelet.yaml "--kubeconfig=$KUBECONFIG" --node-ip=192.0.2.1 --hostname-override=lab >>/var/log/kubelet 2>&1 &
    echo $! >/run/kubelet.pid
}

start_node() {
    local common=("--kubeconfig=$KUBECONFIG" --leader-elect=false --secure-port=0)
    kube-scheduler "${common[@]}" >/var/log/scheduler 2>&1 &
    kube-controller-manager "${common[@]}" --service-account-private-key-file=/tmp/accounts.key --root-ca-file=/tmp/api/apiserver.crt \
        --controllers=daemonset,serviceaccount,root-ca-cert-publisher,garbagecollector,namespace,nodelifecycle,persistentvolume-binder \
        >/var/log/controllers 2>&1 &
    cat >/tmp/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: []
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
makeIPTablesUtilChains: false
oomScoreAdj: 0
resolvConf: ""
volumePluginDir: /var/lib/kubelet/flex
evictionHard: {memory.available: 1Mi}
imageGCHighThresholdPercent: 100
localStorageCapacityIsolation: false
# Nothing but this sandbox and its pods can reach it.
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
END
    start_kubelet
    eventually kubectl wait --for=condition=Ready node/lab --timeout=5s
    eventually kubectl --namespace restricted get serviceaccount default
    eventually kubectl get serviceaccount default
}

# Has the mirror list hashes, as real ones do. The wrapper checks a stored package by those.
list_hashes() {
    local zip
    for zip in /tmp/mirror/*/*/*/*.zip; do
        sed -i "s/\.zip\"/&, \"hashes\": [\"zh:$(sha256sum <"$zip" | cut -d ' ' -f 1)\"]/" "${zip%/*}"/[0-9]*.json
    done
}

start_cluster() {
    prepare_terraform
    start_mirror
    list_hashes
    start_runtime
    build_app_images
    if [[ -n $PROVIDERFS_TEST_BINARY ]]; then build_quick_image; else build_product_image; fi
    start_api_server
    start_node
}
