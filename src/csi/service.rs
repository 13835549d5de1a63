//! Answers the kubelet's gRPC calls: validates them, and decides whether a volume may install.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use prost::Message;
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::Status;
use tonic::body::Body;
use tonic::server::Grpc;
use tonic_prost::ProstCodec;
use tower::service_fn;

use super::Settings;
use super::messages::{
    GetPluginInfoResponse, NodeGetInfoResponse, NodePublishVolumeRequest, NodeUnpublishVolumeRequest, PluginInfo,
    RegistrationStatus, VolumeCapability,
};
use super::volumes::{Order, VolumeError, Volumes};
use crate::terraform::programs;

/// The prefix of the keys that the kubelet sets, overwriting any that a pod's author has set.
const KUBELET_PREFIX: &str = "csi.storage.k8s.io/";
const NAMESPACE_KEY: &str = "csi.storage.k8s.io/pod.namespace";
const POD_KEY: &str = "csi.storage.k8s.io/pod.name";
/// The one attribute that a pod may set.
const CLIENTS_KEY: &str = "clients";
const MAX_CLIENTS: usize = 64;
const MAX_CLIENT_NAME: usize = 64;

pub struct Service {
    pub settings: Settings,
    pub volumes: Mutex<Volumes>,
}

impl Service {
    /// The socket's path. The kubelet sends it, percent-encoded, as the HTTP/2 `:authority`. The `h2` crate allows `%`
    /// only in the userinfo part, so the name has an `@`.
    pub fn socket_path(&self) -> PathBuf {
        self.settings.kubelet.join(format!("plugins_registry/{}@csi.sock", self.settings.name))
    }

    pub async fn serve(self: Arc<Self>, listener: UnixListener) {
        let route = service_fn(move |request: http::Request<Body>| Arc::clone(&self).route(request));
        let server = tonic::transport::Server::builder();
        if let Err(error) = server.serve_with_incoming(route, UnixListenerStream::new(listener)).await {
            tracing::error!("cannot answer the kubelet: {error}");
        }
    }

    async fn route(self: Arc<Self>, request: http::Request<Body>) -> Result<http::Response<Body>, Infallible> {
        let Settings { name, node, .. } = &self.settings;
        Ok(match request.uri().path() {
            "/pluginregistration.Registration/GetInfo" => unary(request, |()| Ok(self.plugin_info())).await,
            "/pluginregistration.Registration/NotifyRegistrationStatus" => unary(request, log_registration).await,
            "/csi.v1.Identity/GetPluginInfo" => {
                let version: &str = env!("CARGO_PKG_VERSION");
                unary(request, |()| {
                    Ok(GetPluginInfoResponse { name: name.clone(), vendor_version: version.to_owned() })
                })
                .await
            }
            "/csi.v1.Node/NodeGetInfo" => unary(request, |()| Ok(NodeGetInfoResponse { node_id: node.clone() })).await,
            // The driver has none of the optional capabilities, and an empty answer to a probe means that it is ready.
            "/csi.v1.Identity/GetPluginCapabilities"
            | "/csi.v1.Identity/Probe"
            | "/csi.v1.Node/NodeGetCapabilities" => unary(request, |()| Ok(())).await,
            "/csi.v1.Node/NodePublishVolume" => unary(request, |call| self.publish(call)).await,
            "/csi.v1.Node/NodeUnpublishVolume" => unary(request, |call| self.unpublish(call)).await,
            _ => Status::unimplemented("providerfs has only inline volumes; use a `csi` volume in the pod").into_http(),
        })
    }

    fn plugin_info(&self) -> PluginInfo {
        PluginInfo {
            kind: "CSIPlugin".to_owned(),
            name: self.settings.name.clone(),
            endpoint: self.socket_path().to_string_lossy().into_owned(),
            supported_versions: vec!["1.0.0".to_owned()],
        }
    }

    fn publish(&self, request: NodePublishVolumeRequest) -> Result<(), Status> {
        let target: PathBuf = self.check_target(&request.volume_id, &request.target_path)?;
        let capability: &VolumeCapability = (request.volume_capability.as_ref().filter(|asked| asked.mount.is_some()))
            .ok_or_else(|| Status::invalid_argument("the volume capability must ask for a filesystem"))?;
        let context: &BTreeMap<String, String> = &request.volume_context;
        let namespace: &String = context.get(NAMESPACE_KEY).ok_or_else(|| {
            Status::invalid_argument("the kubelet has not named the pod; set podInfoOnMount in the CSIDriver object")
        })?;
        let order: Order = Order {
            id: &request.volume_id,
            is_read_only: request.readonly || capability.is_reader_only(),
            may_install: self.settings.install_namespaces.is_match(namespace),
            clients: clients(context)?,
        };
        if self.volumes.lock().publish(&target, &order)? {
            let right: &str = match (order.is_read_only, order.may_install) {
                (true, _) => "a read-only volume, as it asks",
                (false, false) => "a read-only volume, because its namespace may not install",
                (false, true) => "a volume that may install",
            };
            tracing::info!("pod {namespace}/{} has {right}", context.get(POD_KEY).map_or("", String::as_str));
        }
        Ok(())
    }

    fn unpublish(&self, request: NodeUnpublishVolumeRequest) -> Result<(), Status> {
        let target: PathBuf = self.check_target(&request.volume_id, &request.target_path)?;
        Ok(self.volumes.lock().unpublish(&target, &request.volume_id)?)
    }

    /// Returns the target's path below the kubelet's directory of pods.
    fn check_target(&self, id: &str, target: &str) -> Result<PathBuf, Status> {
        if id.is_empty() {
            return Err(Status::invalid_argument("the volume id is missing"));
        }
        let pods: PathBuf = self.settings.kubelet.join("pods");
        let leads_down = |path: &&Path| {
            path.file_name().is_some() && path.components().all(|part| matches!(part, Component::Normal(_)))
        };
        Path::new(target).strip_prefix(&pods).ok().filter(leads_down).map(Path::to_owned).ok_or_else(|| {
            Status::invalid_argument(format!(
                "the target {target:?} is not in {}; set csi.kubeletDir to the kubelet's --root-dir",
                pods.display()
            ))
        })
    }
}

/// The names under which the volume offers the wrapper. Refuses an unknown attribute, as the pod may rely on it.
fn clients(context: &BTreeMap<String, String>) -> Result<BTreeSet<String>, Status> {
    if let Some(key) = context.keys().find(|key| *key != CLIENTS_KEY && !key.starts_with(KUBELET_PREFIX)) {
        return Err(Status::invalid_argument(format!(
            "{key:?} is no attribute of a providerfs volume; remove it from volumeAttributes, which may have only `{CLIENTS_KEY}`"
        )));
    }
    let list: &str = context.get(CLIENTS_KEY).map_or("terraform", String::as_str);
    let names: BTreeSet<String> =
        list.split([',', ' ', '\t', '\r', '\n']).filter(|name| !name.is_empty()).map(str::to_ascii_lowercase).collect();
    let is_client = |name: &String| {
        name.len() <= MAX_CLIENT_NAME && programs::is_client_name(name.as_ref()) && !name.contains(['/', '\0'])
    };
    if names.len() > MAX_CLIENTS || !names.iter().all(is_client) {
        return Err(Status::invalid_argument(format!(
            "the attribute `{CLIENTS_KEY}` is {list:?}; give up to {MAX_CLIENTS} of terraform, tofu and tflint, each perhaps \
             followed by a version, joined by commas"
        )));
    }
    Ok(names)
}

/// Only logs the outcome, because the kubelet retries a failed registration.
fn log_registration(status: RegistrationStatus) -> Result<(), Status> {
    if status.plugin_registered {
        tracing::info!("the kubelet has registered this driver");
    } else {
        tracing::error!("the kubelet has not registered this driver: {}", status.error);
    }
    Ok(())
}

/// Decodes a request, and encodes its answer.
async fn unary<Call: Message + Default + 'static, Answer: Message + 'static>(
    request: http::Request<Body>,
    answer: impl Fn(Call) -> Result<Answer, Status>,
) -> http::Response<Body> {
    let method = service_fn(|call: tonic::Request<Call>| {
        let outcome: Result<Answer, Status> = answer(call.into_inner());
        if let Err(status) = &outcome {
            tracing::warn!("{}", status.message());
        }
        std::future::ready(outcome.map(tonic::Response::new))
    });
    Grpc::new(ProstCodec::default()).unary(method, request).await
}

impl From<VolumeError> for Status {
    fn from(error: VolumeError) -> Self {
        let message: String = error.to_string();
        match error {
            VolumeError::NoMount => Self::unavailable(message),
            VolumeError::Taken(_) => Self::already_exists(message),
            VolumeError::NoPod(_) => Self::failed_precondition(message),
            VolumeError::Io { .. } => Self::internal(message),
        }
    }
}
