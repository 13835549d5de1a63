# shellcheck shell=bash
# What the scripts in the sandbox share. They start at the top of the repository.
set -Eeuo pipefail
tools=$PROVIDERFS_TEST_TOOLS
mkdir -p "$HOME"
trap 'echo "FAILED at ${BASH_SOURCE[0]}:$LINENO: $BASH_COMMAND" >&2' ERR

passed() {
    echo "ok: $*"
}

# Repeats a command until it succeeds, for at most three minutes.
eventually() {
    local end=$((SECONDS + 180))
    until "$@" >/tmp/eventually.log 2>&1; do
        if ((SECONDS > end)); then
            cat /tmp/eventually.log >&2
            echo "gave up waiting for: $*" >&2
            return 1
        fi
        sleep 0.2
    done
}

fails() {
    ! "$@"
}

mounts() {
    grep -c ' - fuse.providerfs ' /proc/self/mountinfo || true
}

has_mounts() {
    [[ $(mounts) == "$1" ]]
}

# Real Terraform, and a packed mirror of two real providers that is laid out for serving too.
prepare_terraform() {
    install "$tools/terraform-1.15.5/bin/terraform" "$tools/tflint-0.62.1/bin/tflint" /usr/local/bin
    local provider name version zip
    for provider in null-3.3.0 random-3.9.0; do
        name=${provider%-*} version=${provider#*-}
        zip=/tmp/mirror/registry.terraform.io/hashicorp/$name/terraform-provider-${name}_${version}_linux_$(dpkg --print-architecture).zip
        mkdir -p "${zip%/*}"
        python3 -c 'import sys, zipfile as z; z.ZipFile(sys.argv[1], "w").write(sys.argv[2], sys.argv[2].split("/")[-1])' \
            "$zip" "$(find "$tools/terraform-provider-$provider/plugins" -type f)"
        echo "{\"versions\": {\"$version\": {}}}" >"${zip%/*}/index.json"
        echo "{\"archives\": {\"linux_$(dpkg --print-architecture)\": {\"url\": \"${zip##*/}\"}}}" >"${zip%/*}/$version.json"
    done
    printf 'provider_installation {\n  filesystem_mirror { path = "/tmp/mirror" }\n}\n' >/tmp/terraformrc
    install tests/deploy/{storm,load} /usr/local/bin
}

# Serves /tmp/mirror and one TFLint plugin over HTTPS, and leaves the settings for that in /tmp/config. Any namespace that
# starts with `cold` has the same packages.
start_mirror() {
    local release=/tmp/github/api/v3/repos/hashicorp/tflint-ruleset-demo/releases zip
    zip=tflint-ruleset-demo_linux_$(dpkg --print-architecture).zip
    mkdir -p /tmp/config $release/{tags,assets}
    python3 -c 'import sys, zipfile as z; z.ZipFile(sys.argv[1], "w").writestr("tflint-ruleset-demo", "x" * 10**6)' $release/assets/2
    sha256sum <$release/assets/2 | sed "s/-/$zip/" >$release/assets/1
    echo "{\"assets\": [{\"id\": 1, \"name\": \"checksums.txt\"}, {\"id\": 2, \"name\": \"$zip\"}]}" >$release/tags/v0.1.0
    openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=mirror -addext subjectAltName=IP:192.0.2.1 \
        -addext basicConstraints=CA:FALSE -keyout /tmp/mirror.key -out /tmp/config/ca.pem 2>/dev/null
    printf 'provider_installation {\n  network_mirror { url = "https://192.0.2.1:8443/" }\n}\n' >/tmp/config/terraformrc
    (exec python3 -c '
import http.server as http, re, ssl
class Handler(http.SimpleHTTPRequestHandler):
    def translate_path(self, path):
        self.directory = "/tmp/github" if path.startswith("/api/") else "/tmp/mirror"
        return super().translate_path(re.sub("/cold[^/]*/", "/hashicorp/", path))
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("/tmp/config/ca.pem", "/tmp/mirror.key")
http.ThreadingHTTPServer.request_queue_size = 64
server = http.ThreadingHTTPServer(("192.0.2.1", 8443), Handler)
server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
server.serve_forever()' 2>/var/log/mirror) &
}

# Installs the .deb that is made from the static build.
install_deb() {
    mount-helpers/deb/build "$PROVIDERFS_STATIC" /tmp/deb >/dev/null
    # Slim images tell dpkg to leave manual pages out.
    dpkg --path-include '/usr/share/*' --install /tmp/deb/providerfs_*.deb >/dev/null 2>/tmp/dpkg.log || cat /tmp/dpkg.log
    dpkg --status providerfs | grep -q 'install ok installed'
}

# etcd and an API server, with kubectl and helm on PATH.
start_api_server() {
    local bin token
    for bin in "$tools"/{kubernetes-*,etcd-*}/bin; do PATH=$bin:$PATH; done
    export KUBECONFIG=/tmp/kubeconfig
    token=$(openssl rand -hex 16)
    echo "$token,admin,1,system:masters" >/tmp/tokens
    openssl genrsa -out /tmp/accounts.key 2048 2>/dev/null
    etcd --data-dir /run/etcd --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
        --listen-peer-urls http://127.0.0.1:2380 >/var/log/etcd 2>&1 &
    kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=/tmp/api --bind-address=127.0.0.1 \
        --advertise-address=192.0.2.1 --service-cluster-ip-range=10.96.0.0/24 --allow-privileged=true \
        --token-auth-file=/tmp/tokens --authorization-mode=RBAC --service-account-issuer=lab \
        --service-account-key-file=/tmp/accounts.key --service-account-signing-key-file=/tmp/accounts.key \
        --kubelet-preferred-address-types=InternalIP >/var/log/api 2>&1 &
    cat >$KUBECONFIG <<END
apiVersion: v1
kind: Config
current-context: lab
clusters: [{name: lab, cluster: {server: "https://127.0.0.1:6443", certificate-authority: /tmp/api/apiserver.crt}}]
users: [{name: admin, user: {token: "$token"}}]
contexts: [{name: lab, context: {cluster: lab, user: admin}}]
END
    chmod 600 $KUBECONFIG
    eventually kubectl get namespace default
    kubectl create namespace restricted >/dev/null
    kubectl label namespace restricted pod-security.kubernetes.io/enforce=restricted >/dev/null
}

# Renders the values for Atlantis or Coder into the pod that their chart would make of them.
render_host() {
    helm template --show-only "templates/${1%-csi}.yaml" tests/deploy/hosts --values "mount-helpers/kubernetes/$1-values.yaml" \
        --set "host=${1%-csi}"
}
