//! The cluster's API servers one by one, which a balancer hides: their addresses, their names and their CAs.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::client::ConfigExt;
use kube::{Api, Client, Config};
use parking_lot::Mutex;
use rustls::SignatureScheme;
use rustls::client::ResolvesClientCert;
use rustls::sign::CertifiedKey;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::calls::call;
use crate::pki::{self, CaUse, Certificate};

/// An admin's laptop often has no route to the control plane's own addresses, and a command must not hang on that.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// A name that is in every API server's certificate.
const SERVICE_NAME: &str = "kubernetes.default.svc";

/// One API server, and the way to call that one.
pub struct ApiServer {
    pub address: String,
    pub config: Config,
}

impl ApiServer {
    /// A client of this API server, once it has answered a first call.
    pub async fn connect(&self) -> Result<Client> {
        let client = super::client(self.config.clone())?;
        let reach = tokio::time::timeout(CONNECT_TIMEOUT, call("reach it", client.apiserver_version())).await;
        reach.map_err(|_| anyhow!("it does not answer from here"))??;
        Ok(client)
    }
}

/// The API servers behind the Service `kubernetes`. If that lists one or none, it is the one that `config` reaches.
pub async fn list(client: &Client, config: &Config) -> Result<Vec<ApiServer>> {
    let slices = Api::<EndpointSlice>::namespaced(client.clone(), "default");
    let slice = json!(call("list the API servers", slices.get_opt("kubernetes")).await?);
    let port = slice.pointer("/ports/0/port").and_then(|port| u16::try_from(port.as_u64()?).ok());
    let endpoints = slice.get("endpoints").and_then(Value::as_array).into_iter().flatten();
    let hosts = endpoints.filter_map(|it| it.pointer("/addresses/0")?.as_str()?.parse::<IpAddr>().ok());
    let addresses: BTreeSet<SocketAddr> = hosts.filter_map(|host| Some((host, port?).into())).collect();
    if addresses.len() < 2 {
        let address = addresses.first().map_or_else(|| address_of(config), ToString::to_string);
        return Ok(vec![ApiServer { address, config: config.clone() }]);
    }
    let direct = |address: SocketAddr| {
        let mut config = config.clone();
        config.cluster_url = format!("https://{address}").parse()?;
        config.tls_server_name.get_or_insert_with(|| SERVICE_NAME.to_owned());
        Ok(ApiServer { address: address.to_string(), config })
    };
    addresses.into_iter().map(direct).collect()
}

/// The host and the port that `config` calls.
pub fn address_of(config: &Config) -> String {
    format!("{}:{}", config.cluster_url.host().unwrap_or_default(), config.cluster_url.port_u16().unwrap_or(443))
}

/// Connects to the API server that `config` calls. Its certificate is verified as for any call.
pub async fn handshake(config: &Config) -> Result<Handshake> {
    let host = config.cluster_url.host().unwrap_or_default().trim_matches(['[', ']']);
    let name = config.tls_server_name.as_deref().unwrap_or(host).to_owned().try_into()?;
    let mut tls = config.rustls_client_config()?;
    let recorder = Arc::new(ClientCaRecorder { inner: tls.client_auth_cert_resolver, subjects: Mutex::default() });
    tls.client_auth_cert_resolver = recorder.clone();
    let connector = TlsConnector::from(Arc::new(tls));
    let handshake = async { connector.connect(name, TcpStream::connect(address_of(config)).await?).await };
    let stream = tokio::time::timeout(CONNECT_TIMEOUT, handshake).await??;
    let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
    let names = pki::alternative_names(&pki::parse(chain.first().context("it showed no certificate")?)?)?;
    Ok(Handshake { names: names.into_iter().collect(), chain, client_cas: recorder.subjects.lock().clone() })
}

/// What an API server shows in a TLS handshake.
pub struct Handshake {
    /// The SANs of its certificate.
    pub names: BTreeSet<String>,
    chain: Vec<Certificate>,
    /// The subject of each CA that it accepts client certificates from.
    client_cas: Vec<Vec<u8>>,
}

impl Handshake {
    /// Which of these CAs the API server uses. A handshake names a CA only by its subject, which several CAs can share.
    /// If it lists a subject fewer times than the bundle does, we assume that it trusts the oldest CAs of that subject.
    pub fn ca_use(&self, bundle: &[Certificate]) -> CaUse {
        let mut cas: Vec<_> = bundle.iter().filter_map(|der| Some((der, pki::parse(der).ok()?))).collect();
        cas.sort_by_key(|(_, ca)| pki::validity(ca));
        let mut listed = self.client_cas.clone();
        let trusts = cas.iter().filter_map(|(der, ca)| {
            listed.swap_remove(listed.iter().position(|subject| subject == ca.subject().as_raw())?);
            pki::ca_id(der)
        });
        CaUse { trusts: trusts.collect(), issuers: pki::issuer_id(&self.chain, bundle).into_iter().collect() }
    }
}

#[derive(Debug)]
struct ClientCaRecorder {
    inner: Arc<dyn ResolvesClientCert>,
    subjects: Mutex<Vec<Vec<u8>>>,
}

impl ResolvesClientCert for ClientCaRecorder {
    fn resolve(&self, subjects: &[&[u8]], schemes: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        *self.subjects.lock() = subjects.iter().map(|subject| subject.to_vec()).collect();
        self.inner.resolve(subjects, schemes)
    }

    fn has_certs(&self) -> bool {
        self.inner.has_certs()
    }
}
