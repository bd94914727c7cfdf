//! The node's private keys, which are made on the node and never leave it.

use anyhow::{Context, Result};
use rcgen::{CertificateParams, KeyPair};

use crate::pki;
use crate::wire::{ExpectedCsr, JoinRequest};

pub struct Keys {
    pub client: KeyPair,
    pub serving: KeyPair,
}

impl Keys {
    pub fn generate() -> Result<Self> {
        Ok(Self { client: pki::new_key()?, serving: pki::new_key()? })
    }

    /// Puts a CSR for each key into the request.
    pub fn fill(&self, request: &mut JoinRequest, expected: Option<&ExpectedCsr>) -> Result<()> {
        let node = expected.map(|expected| expected.node_name.as_str());
        let hosts = expected.map(|expected| expected.serving_names.as_slice()).unwrap_or_default();
        request.client_csr = Some(csr(&self.client, node, &[])?);
        request.serving_csr = Some(csr(&self.serving, node, hosts)?);
        Ok(())
    }
}

/// Makes a CSR. Most signers take only the key from it, so `node` and `hosts` are set only if the server asks for them.
pub fn csr(key: &KeyPair, node: Option<&str>, hosts: &[String]) -> Result<String> {
    let request = || {
        let mut params = CertificateParams::new(hosts)?;
        params.distinguished_name = pki::subject_for(node, "node-join");
        params.serialize_request(key)?.pem()
    };
    request().context("cannot make a CSR")
}
