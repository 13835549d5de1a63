# shellcheck shell=bash
# What the scripts that run pods share.

export manifests=mount-helpers/kubernetes

show_state() {
    kubectl get pods,events --all-namespaces 2>&1 | grep -v 'Normal\|MissingClusterDNS' | tail -n 30
    for pod in $(kubectl --namespace default get pods -o name); do kubectl --namespace default logs --all-containers --tail 10 "$pod"; done
}
trap '(($? == 0)) || [[ -z ${KUBECONFIG:-} ]] || show_state' EXIT

# shellcheck disable=SC2120
apply() {
    sed -E 's,(image"?: ?"?)providerfs:,\1localhost/providerfs:,g; s,hashicorp/terraform:1.15.5|busybox:1.37,localhost/terraform:1,g' |
        kubectl apply -f - "$@" >/dev/null
}

ready() {
    kubectl wait --for=condition=Ready --timeout=180s "$@" >/dev/null
}

in_app() {
    kubectl exec "$1" --container app -- sh -ec "$2"
}

downloads() {
    grep -c '\.zip ' /var/log/mirror
}

# Prints a lock file with the zh: of each zip in the mirror. Its h1: is this platform's, or with `mac` another's.
lock_file() {
    python3 - "$1" /tmp/mirror/*/*/*/*.zip <<'END'
import base64, hashlib, pathlib, sys, zipfile
for path in map(pathlib.Path, sys.argv[2:]):
    package = zipfile.ZipFile(path)
    [name] = package.namelist()
    contents = b"for darwin_arm64" if sys.argv[1] == "mac" else package.read(name)
    h1 = base64.b64encode(hashlib.sha256(f"{hashlib.sha256(contents).hexdigest()}  {name}\n".encode()).digest()).decode()
    print(f'provider "{path.parent.relative_to("/tmp/mirror")}" {{\n  version = "{path.name.split("_")[1]}"')
    print(f'  hashes = ["h1:{h1}", "zh:{hashlib.sha256(path.read_bytes()).hexdigest()}"]\n}}')
END
}

# Takes NAMESPACE/POD. Requires that its wrapped inits pass, and that nothing it tries changes the node's store.
assert_cannot_install() {
    local before
    before=$(store_contents)
    # shellcheck disable=SC2016
    kubectl --namespace "${1%/*}" exec "${1#*/}" --container app -- sh -ec 'storm 1
        export CHECKPOINT_DISABLE=1 HOME=/tmp
        mkdir /tmp/new && cd /tmp/new
        printf "terraform {\nrequired_providers {\nnull = { source = \"coldest/null\" }\n}\n}\n" >main.tf
        refused() { if "$@" >log 2>&1 || ! grep -qi "read-only" log; then echo "not refused: $*" && cat log && false; fi; }
        refused /bin/terraform init -no-color
        terraform init -no-color >log 2>&1 && grep -q installNamespaces log || { cat log && false; }
        refused sh -c "echo >/providerfs/cache/.providerfs-inbox"
        refused rm -r /providerfs/cache/registry.terraform.io'
    [[ $(store_contents) == "$before" ]]
}

store_contents() {
    (cd /var/lib/providerfs/store && find current blobs generations staging -type f -exec sha256sum {} + | sort)
}
