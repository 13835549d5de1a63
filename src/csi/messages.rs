//! The messages of CSI 1.x and of the kubelet's plugin registration, with only the fields that this driver uses.
//!
//! The numbers are those of `csi.proto` and `pluginregistration/v1/api.proto`. A message with no such field is `()`.

use std::collections::BTreeMap;

use prost::Message;

#[derive(Message)]
pub struct PluginInfo {
    #[prost(string, tag = "1")]
    pub kind: String,
    #[prost(string, tag = "2")]
    pub name: String,
    /// The socket's path on the node.
    #[prost(string, tag = "3")]
    pub endpoint: String,
    #[prost(string, repeated, tag = "4")]
    pub supported_versions: Vec<String>,
}

#[derive(Message)]
pub struct RegistrationStatus {
    #[prost(bool, tag = "1")]
    pub plugin_registered: bool,
    #[prost(string, tag = "2")]
    pub error: String,
}

#[derive(Message)]
pub struct GetPluginInfoResponse {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub vendor_version: String,
}

#[derive(Message)]
pub struct NodeGetInfoResponse {
    #[prost(string, tag = "1")]
    pub node_id: String,
}

/// The `secrets` field is left out, so that secrets cannot reach a log.
#[derive(Message)]
pub struct NodePublishVolumeRequest {
    #[prost(string, tag = "1")]
    pub volume_id: String,
    #[prost(string, tag = "4")]
    pub target_path: String,
    #[prost(message, optional, tag = "5")]
    pub volume_capability: Option<VolumeCapability>,
    #[prost(bool, tag = "6")]
    pub readonly: bool,
    /// The pod's `volumeAttributes`, and what the kubelet says about the pod.
    #[prost(btree_map = "string, string", tag = "8")]
    pub volume_context: BTreeMap<String, String>,
}

#[derive(Message)]
pub struct VolumeCapability {
    /// Present for a filesystem, and missing for a block device.
    #[prost(message, optional, tag = "2")]
    pub mount: Option<()>,
    #[prost(message, optional, tag = "3")]
    pub access_mode: Option<AccessMode>,
}

#[derive(Message)]
pub struct AccessMode {
    #[prost(int32, tag = "1")]
    pub mode: i32,
}

impl VolumeCapability {
    pub fn is_reader_only(&self) -> bool {
        const SINGLE_NODE_READER_ONLY: i32 = 2;
        const MULTI_NODE_READER_ONLY: i32 = 3;
        matches!(self.access_mode, Some(AccessMode { mode: SINGLE_NODE_READER_ONLY | MULTI_NODE_READER_ONLY }))
    }
}

#[derive(Message)]
pub struct NodeUnpublishVolumeRequest {
    #[prost(string, tag = "1")]
    pub volume_id: String,
    #[prost(string, tag = "2")]
    pub target_path: String,
}
