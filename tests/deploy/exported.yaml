# A pod that uses `fetch` and `export`, as an earlier release's recipe did. Such manifests must keep working.
apiVersion: v1
kind: ConfigMap
metadata:
  name: terraformrc
data:
  terraformrc: |
    provider_installation {
      filesystem_mirror {
        path = "/providers"
      }
    }
---
apiVersion: v1
kind: Pod
metadata:
  name: terraform
spec:
  securityContext: {runAsNonRoot: true, runAsUser: 100, seccompProfile: {type: RuntimeDefault}}
  initContainers:
    # For lock files, add: --lock, /etc/providerfs/NAME.lock.hcl
    - name: providerfs-fetch
      image: providerfs:0.2.0
      args: [fetch, "hashicorp/null@~> 3.0", "hashicorp/random@~> 3.0"]
      securityContext: &confined {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      # Both optional: variables such as TF_TOKEN_*, HTTPS_PROXY and TF_CLI_CONFIG_FILE, and files.
      envFrom:
        - secretRef: {name: providerfs, optional: true}
      volumeMounts:
        - {name: providerfs-store, mountPath: /store}
        - {name: providerfs-config, mountPath: /etc/providerfs, readOnly: true}
    - name: providerfs-export
      image: providerfs:0.2.0
      args: [export, /providers]
      securityContext: *confined
      volumeMounts:
        - {name: providerfs-store, mountPath: /store}
        - {name: providers, mountPath: /providers}
  containers:
    # Leave TF_PLUGIN_CACHE_DIR unset: working directories link straight to the mirror.
    - name: app
      image: hashicorp/terraform:1.15.5
      command: [sh, -c, "trap exit TERM; sleep infinity & wait"]
      securityContext: *confined
      env:
        - {name: TF_CLI_CONFIG_FILE, value: /etc/terraform/terraformrc}
      volumeMounts:
        - {name: providers, mountPath: /providers, readOnly: true}
        - {name: terraformrc, mountPath: /etc/terraform, readOnly: true}
  volumes:
    - {name: providers, emptyDir: {}}
    - {name: terraformrc, configMap: {name: terraformrc}}
    - {name: providerfs-store, emptyDir: {}}
    - {name: providerfs-config, configMap: {name: providerfs, optional: true}}
