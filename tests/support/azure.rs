//! One double for Azure: a VM's metadata service, ARM, and the folder in which Microsoft publishes its CAs.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::double::{Double, header, pairs};
use super::http::Call;
use super::pki::{ANY_CSR, CA, Pair, RSA, Spec, spec};
use super::process::command;
use super::{Run, SECRET, Server, Timestamp, Value, World, binding, json, minutes_ago, serial, text, with};

pub const SUBSCRIPTION: &str = "8d1c0f2e-5b7a-4c39-9e64-1a2b3c4d5e6f";
pub const GROUP: &str = "/subscriptions/8d1c0f2e-5b7a-4c39-9e64-1a2b3c4d5e6f/resourceGroups/Prod-Nodes/providers";
const PAGE: usize = 400;

#[derive(Default)]
pub struct State {
    /// The resources, by their IDs in lower case.
    pub resources: BTreeMap<String, Value>,
    /// Replies to give in place of ours, by the end of the path in lower case.
    pub overrides: BTreeMap<String, (u16, Value)>,
    /// The CAs in DER, by their files' names.
    pub published: BTreeMap<String, Vec<u8>>,
    pub arm_calls: Vec<String>,
    pub fetches: usize,
    url: String,
}

pub struct Azure {
    pub root: Pair,
    pub signer: Pair,
    state: Arc<Mutex<State>>,
    _double: Double,
}

#[derive(Clone)]
pub struct Vm {
    pub id: String,
    pub vm_id: String,
    pub address: String,
}

impl Azure {
    pub fn serve(world: &mut World) -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let shared = state.clone();
        let double = Double::start("127.0.0.1", move |head, _| answer(&mut shared.lock().unwrap(), head));
        state.lock().unwrap().url = double.url.clone();
        let root = Pair::root(&world.path(""), spec("/CN=Root", CA));
        let settings =
            json!({"caFile": root.cert, "armEndpoint": double.url, "issuersUrl": format!("{}/certs/", double.url)});
        world.only("azure", settings, json!({"subscription": SUBSCRIPTION, "resourceGroup": "prod-nodes"}));
        world.environment.push(("AZURE_METADATA_HOST", double.url.clone()));
        let mut azure = Self { signer: root.clone(), root, state, _double: double };
        azure.signer = azure.new_signer(&azure.root, "westeurope.metadata.azure.com");
        azure
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// A certificate under a new intermediate, which is published.
    pub fn new_signer(&self, root: &Pair, name: &str) -> Pair {
        let number = serial();
        let issuer = root.issue(spec(&format!("/CN=Issuing {number}"), CA));
        let file = format!("Issuing%20{number}.crt");
        self.state().published.insert(file.clone(), pem::parse(issuer.pem()).unwrap().into_contents());
        let extensions = format!(
            "subjectAltName=DNS:{name} extendedKeyUsage=serverAuth \
             authorityInfoAccess=caIssuers;URI:http://www.microsoft.com/pkiops/certs/{file}"
        );
        issuer.issue(Spec { key: RSA, ..spec("/CN=metadata", &extensions) })
    }

    /// Adds a VM and its interface. `path` is what follows `Microsoft.Compute/`.
    pub fn create(&self, path: &str, changes: Value) -> Vm {
        let number = serial();
        let id = format!("{GROUP}/Microsoft.Compute/{path}");
        let vm_id = format!("00000000-0000-4000-8000-{number:012x}");
        let address = format!("127.77.{}.{}", number / 250 % 250, number % 250 + 1);
        let interface = if path.starts_with("virtualMachineScaleSets") {
            format!("{id}/networkInterfaces/nic")
        } else {
            format!("{GROUP}/Microsoft.Network/networkInterfaces/nic{number}")
        };
        let configuration =
            |address: &str, primary: bool| json!({"properties": {"privateIPAddress": address, "primary": primary}});
        let configurations = [configuration(&address, true), configuration("127.78.0.1", false)];
        self.put(&interface, json!({"properties": {"ipConfigurations": configurations}}));
        let properties = json!({
            "vmId": vm_id, "provisioningState": "Creating", "timeCreated": minutes_ago(1),
            "hardwareProfile": {"vmSize": "Standard_D4s_v5"}, "osProfile": {"computerName": format!("Host{number}")},
            "networkProfile": {"networkInterfaces": [{"id": interface}]},
        });
        self.put(&id, with(&json!({"location": "westeurope", "properties": properties}), changes));
        Vm { id, vm_id, address }
    }

    pub fn put(&self, id: &str, resource: Value) {
        let resource = with(&resource, json!({"id": id, "name": id.rsplit('/').next()}));
        self.state().resources.insert(id.to_lowercase(), resource);
    }

    pub fn join(&self, server: &Server, vm: &Vm) -> Call {
        server.join(&vm.request(&self.signer, json!({}))).from(&vm.address)
    }

    /// The metadata service of this VM.
    pub fn metadata(&self, vm: &Vm) -> Double {
        let (vm, signer) = (vm.clone(), self.signer.clone());
        Double::start("127.0.0.1", move |head, _| {
            assert_eq!(header(head, "metadata"), "true");
            let query: BTreeMap<_, _> = pairs(head.uri.query().unwrap()).into_iter().collect();
            match head.uri.path() {
                "/metadata/instance/compute/vmId" => (200, vm.vm_id.clone()),
                "/metadata/instance/compute/resourceId" => (200, vm.id.clone()),
                _ => {
                    let document = vm.document(&signer, json!({"nonce": query["nonce"]}));
                    (200, json!({"encoding": "pkcs7", "signature": document}).to_string())
                }
            }
        })
    }
}

impl Vm {
    /// A request whose document has these changes.
    pub fn request(&self, signer: &Pair, changes: Value) -> Value {
        static NONCE: std::sync::OnceLock<String> = std::sync::OnceLock::new();
        let request = json!({"authorizer": "azure", "joinSecret": SECRET, "clientCsr": ANY_CSR.pem});
        let nonce = NONCE.get_or_init(|| command("sha256sum").feed(binding("prod", &request)).ok()[..32].to_owned());
        let document = self.document(signer, with(&json!({"nonce": nonce}), changes));
        with(&request, json!({"proof": json!({"document": document, "resourceId": self.id}).to_string()}))
    }

    fn document(&self, signer: &Pair, changes: Value) -> String {
        let times = json!({"createdOn": time(minutes_ago(0)), "expiresOn": time(minutes_ago(-360))});
        let content = with(&json!({"vmId": self.vm_id, "subscriptionId": SUBSCRIPTION, "timeStamp": times}), changes);
        let mut sign = command("openssl");
        sign.words("cms -sign -binary -nodetach -noattr -outform PEM -signer")
            .arg(&signer.cert)
            .arg("-inkey")
            .arg(&signer.key);
        let der = hex::encode(pem::parse(sign.feed(content.to_string()).ok()).unwrap().contents());
        // Like Azure, name sha256WithRSAEncryption as the digest.
        BASE64_STANDARD.encode(hex::decode(der.replace("0609608648016503040201", "06092a864886f70d01010b")).unwrap())
    }
}

pub fn time(at: Timestamp) -> String {
    at.strftime("%m/%d/%y %H:%M:%S -0000").to_string()
}

fn answer(state: &mut State, head: &Parts) -> (u16, Response) {
    let path = head.uri.path();
    if let Some(file) = path.strip_prefix("/certs/") {
        state.fetches += 1;
        return state.published.get(file).map_or((404, ().into_response()), |der| (200, der.clone().into_response()));
    }
    let query: BTreeMap<_, _> = pairs(head.uri.query().unwrap()).into_iter().collect();
    let (status, reply) = if path == "/metadata/identity/oauth2/token" {
        assert_eq!((header(head, "metadata"), query["resource"].as_str()), ("true", "https://management.azure.com/"));
        (200, json!({"access_token": "arm-token", "expires_in": "86399"}))
    } else {
        assert_eq!(header(head, "authorization"), "Bearer arm-token");
        state.arm_calls.push(path.to_owned());
        arm(state, &path.to_lowercase(), &query)
    };
    (status, ([("retry-after", "40")], reply.to_string()).into_response())
}

fn arm(state: &State, path: &str, query: &BTreeMap<String, String>) -> (u16, Value) {
    if let Some((_, reply)) = state.overrides.iter().find(|(end, _)| path.ends_with(*end)) {
        return reply.clone();
    }
    let (parent, kind) = path.rsplit_once('/').unwrap();
    if !["virtualmachines", "virtualmachinescalesets", "networkinterfaces", "publicipaddresses"].contains(&kind) {
        let missing = (404, json!({"error": {"code": "ResourceNotFound"}}));
        return state.resources.get(path).map_or(missing, |resource| (200, resource.clone()));
    }
    if !path.starts_with(&GROUP.to_lowercase()) {
        return (404, json!({"error": {"code": "ResourceGroupNotFound"}}));
    }
    if kind == "networkinterfaces" && parent.contains("scalesets") && query["api-version"] != "2018-10-01" {
        return (400, json!({"error": {"code": "NoRegisteredProviderFound"}}));
    }
    let is_listed = |id: &str| {
        let own_parent = id.rsplit_once('/').unwrap().0;
        own_parent == path
            || (kind == "networkinterfaces" && id.starts_with(&format!("{parent}/")) && own_parent.ends_with(kind))
    };
    let all: Vec<_> = state.resources.values().filter(|it| is_listed(&text(&it["id"]).to_lowercase())).collect();
    let start: usize = query.get("skip").map_or(0, |skip| skip.parse().unwrap());
    let next = format!("{}{path}?api-version={}&skip={}", state.url, query["api-version"], start + PAGE);
    let page: Vec<_> = all.iter().skip(start).take(PAGE).collect();
    (200, json!({"value": page, "nextLink": (start + PAGE < all.len()).then_some(next)}))
}
