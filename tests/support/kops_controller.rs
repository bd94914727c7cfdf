//! A double of kops-controller's `/bootstrap`.
//!
//! It is told who each token is from, and does not ask STS or Google.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};

use rcgen::ExtendedKeyUsagePurpose::{self, ClientAuth, ServerAuth};
use rcgen::{CertificateParams, DistinguishedName, DnType, Issuer, KeyPair, SubjectPublicKeyInfo};

use super::double::{Double, header};
use super::pki::{Pair, spec};
use super::{Value, World, json, read, serial, text, until};

pub const SERVER_NAME: &str = "kops-controller.internal.prod";

/// The config that every node gets. Its hash is pinned in user data, so not a byte of it may change.
pub const NODE_CONFIG: &str = r#"{"nodeupConfig":"a: \u003cb\u003e\n","nodeSecrets":{"dockerconfig":"c2VjcmV0"}}"#;

/// What kops-controller has found out about a caller.
#[derive(Clone)]
pub struct Identity {
    pub name: String,
    pub alternative_names: Vec<String>,
}

#[derive(Default)]
pub struct State {
    /// By the `Authorization` header.
    pub identities: HashMap<String, Identity>,
    /// The `Authorization` header and the body of each call.
    pub calls: Vec<(String, String)>,
    /// The status and body of every reply.
    pub failure: Option<(u16, String)>,
    /// Keeps calls waiting.
    pub is_held: bool,
    /// Leaves out the check for a Node that is ready, which starts a process for each call.
    pub skips_node_check: bool,
    /// Subjects to give in place of the right ones, by the certificate's name.
    pub subjects: HashMap<&'static str, String>,
}

pub struct KopsController {
    pub double: Double,
    pub tls: Pair,
    state: Arc<Mutex<State>>,
}

impl KopsController {
    /// Starts the double, and puts the world's servers in front of it, with no signer of their own.
    pub fn serve(world: &mut World) -> Self {
        let controller = Self::listen(world, "127.0.0.1:0");
        let nodeup = json!({
            "listen": format!("{}:0", world.host), "upstream": controller.double.url, "serverName": SERVER_NAME,
            "tls": {"certFile": controller.tls.cert, "keyFile": controller.tls.key},
        });
        world.configure(json!({"signer": null, "nodeup": nodeup}));
        controller
    }

    pub fn listen(world: &World, address: &str) -> Self {
        let tls = world.ca.issue(spec("/CN=kops-controller", &format!("subjectAltName=DNS:{SERVER_NAME}")));
        Self::listen_as(world, address, tls)
    }

    pub fn listen_as(world: &World, address: &str, tls: Pair) -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let shared = state.clone();
        let ca = world.ca.clone();
        let cluster = world.shared_cluster();
        let double = Double::start_tls_at(address, &tls, None, move |head, body| {
            if head.uri.path() == "/healthz" {
                return shared.lock().unwrap().failure.clone().unwrap_or((200, "ok".to_owned()));
            }
            assert_eq!((head.method.as_str(), head.uri.path()), ("POST", "/bootstrap"));
            let token = header(head, "authorization");
            shared.lock().unwrap().calls.push((token.to_owned(), body.clone()));
            until("the test to let kops-controller answer", || !shared.lock().unwrap().is_held);
            let (identity, subjects) = {
                let state = shared.lock().unwrap();
                match (&state.failure, state.identities.get(token)) {
                    (Some(failure), _) => return failure.clone(),
                    (None, None) => return (403, "failed to verify token".to_owned()),
                    (None, Some(identity)) => (identity.clone(), state.subjects.clone()),
                }
            };
            let skips_node_check = shared.lock().unwrap().skips_node_check;
            if !skips_node_check && cluster.ready_node(&identity.name).is_some() {
                return (409, "node already registered".to_owned());
            }
            (200, reply(&ca, &identity, &subjects, &serde_json::from_str(&body).unwrap()))
        });
        Self { double, tls, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn reply(ca: &Pair, identity: &Identity, subjects: &HashMap<&str, String>, request: &Value) -> String {
    let name = &identity.name;
    let mut certificates = BTreeMap::new();
    for (purpose, key) in request["certs"].as_object().into_iter().flatten() {
        let (subject, usage, hosts) = match purpose.as_str() {
            "kubelet" => (format!("/O=system:nodes/CN=system:node:{name}"), ClientAuth, &[][..]),
            "kubelet-server" => (format!("/CN={name}"), ServerAuth, &identity.alternative_names[..]),
            "etcd-client-cilium" => ("/CN=cilium".to_owned(), ClientAuth, &[][..]),
            shared => (format!("/CN=system:{shared}"), ClientAuth, &[][..]),
        };
        let subject = subjects.get(purpose.as_str()).unwrap_or(&subject);
        certificates.insert(purpose, sign(ca, subject, usage, hosts, text(key)));
    }
    let config =
        if request["includeNodeConfig"] == true { format!(",\"nodeConfig\":{NODE_CONFIG}") } else { String::new() };
    format!("{{\"Certs\":{}{config}}}\n", json!(certificates))
}

/// `key` is labelled as nodeup labels it. kops backdates its certificates, and these start in 2020.
pub fn sign(ca: &Pair, subject: &str, usage: ExtendedKeyUsagePurpose, hosts: &[String], key: &str) -> String {
    let mut params = CertificateParams::new(hosts).unwrap();
    params.distinguished_name = DistinguishedName::new();
    for (kind, value) in subject.split('/').filter_map(|part| part.split_once('=')) {
        let kind = match kind {
            "O" => DnType::OrganizationName,
            "OU" => DnType::OrganizationalUnitName,
            _ => DnType::CommonName,
        };
        params.distinguished_name.push(kind, value);
    }
    params.extended_key_usages = vec![usage];
    params.serial_number = Some(u64::from(serial()).into());
    params.not_before = rcgen::date_time_ymd(2020, 1, 1);
    params.not_after = time::OffsetDateTime::now_utc() + time::Duration::days(455);
    let issuer = Issuer::from_ca_cert_pem(&ca.pem(), KeyPair::from_pem(&read(&ca.key)).unwrap()).unwrap();
    let key = SubjectPublicKeyInfo::from_der(pem::parse(key).unwrap().contents()).unwrap();
    params.signed_by(&key, &issuer).unwrap().pem()
}
