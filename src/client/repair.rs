//! Puts back the files that the kubelet's unit reads, as far as that can be done with no server.

use anyhow::Result;

use super::files::NodeFiles;
use super::installed_credentials::InstalledCertificate;
use super::origin::Origin;
use super::save_credentials::link_serving_pair;
use crate::pki;
use crate::system::files::{self, PUBLIC};
use crate::wire::Kubelet;

/// Whether the node lacks a file that only the server can give in full.
pub fn needs_server(node: &NodeFiles, held: &InstalledCertificate) -> bool {
    node.saved_name().is_none_or(|(name, _)| name.as_str() != held.node) || !node.drop_in().exists()
}

/// Returns the names of the files that it wrote. `before_change` is called before each.
pub fn restore(
    node: &NodeFiles,
    held: &InstalledCertificate,
    origin: &Origin,
    before_change: impl Fn() -> Result<()>,
) -> Result<Vec<&'static str>> {
    let mut restored = Vec::new();
    let mut restore = |name: &'static str, is_needed: bool, write: &dyn Fn() -> Result<()>| -> Result<()> {
        if is_needed {
            before_change()?;
            write()?;
            restored.push(name);
        }
        Ok(())
    };
    let has_name = node.saved_name().is_some_and(|(name, _)| name.as_str() == held.node);
    restore("node.env", !has_name, &|| {
        node.save_name(&held.node.parse().map_err(anyhow::Error::msg)?, &origin.provider_id)
    })?;
    // The next `sync` fetches the real settings.
    restore("the kubelet's settings", !node.drop_in().exists(), &|| node.configure(&Kubelet::default()))?;
    let lacks_ca = !held.cluster_cas.is_empty() && pki::read_certificates(&node.cluster_ca()).is_err();
    restore("ca.crt", lacks_ca, &|| files::write(&node.cluster_ca(), &pki::to_pem(&held.cluster_cas), PUBLIC))?;
    let lacks_link = node.serving_links().iter().any(|link| !link.exists());
    let has_pair = node.own_serving_pair().is_some_and(|pair| pair.exists());
    restore("kubelet.crt and kubelet.key", has_pair && lacks_link, &|| link_serving_pair(node))?;
    Ok(restored)
}
