//! Doubles of Google's key set, Compute API and metadata server.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use axum::http::request::Parts;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jsonwebtoken::{Algorithm, EncodingKey, Header};

use super::double::{Double, header, pairs};
use super::http::Call;
use super::pki::{ANY_CSR, openssl};
use super::{SECRET, Server, Timestamp, Value, World, binding, json, minutes_ago, serial, text, with};

pub const ACCOUNT: &str = "nodes@acme.iam.gserviceaccount.com";
pub const ZONE: &str = "zones/europe-west1-b";
const API: &str = "https://www.googleapis.com/compute/v1";

pub struct SigningKey {
    pub id: &'static str,
    key: EncodingKey,
    pub jwk: Value,
}

pub static KEYS: LazyLock<[SigningKey; 2]> = LazyLock::new(|| {
    ["first", "second"].map(|id| {
        let pem = openssl("genrsa -traditional 2048", "");
        let modulus = hex::decode(openssl("rsa -noout -modulus", &pem).trim().trim_start_matches("Modulus=")).unwrap();
        let jwk = json!({"kid": id, "kty": "RSA", "alg": "RS256", "use": "sig", "e": "AQAB", "n": BASE64_URL_SAFE_NO_PAD.encode(modulus)});
        SigningKey { id, key: EncodingKey::from_rsa_der(pem::parse(pem).unwrap().contents()), jwk }
    })
});

impl SigningKey {
    pub fn sign(&self, id: &str, claims: &Value) -> String {
        let mut header = Header::new(Algorithm::RS256);
        header.kid = Some(id.to_owned());
        jsonwebtoken::encode(&header, claims, &self.key).unwrap()
    }
}

/// A VM as the API describes it, and its project.
#[derive(Clone)]
pub struct Vm(pub Value, pub &'static str);

impl Vm {
    pub fn name(&self) -> &str {
        text(&self.0["name"])
    }

    pub fn address(&self) -> &str {
        text(&self.0["networkInterfaces"][0]["networkIP"])
    }

    pub fn path(&self) -> String {
        format!("projects/{}/{ZONE}/instances/{}", self.1, self.name())
    }

    pub fn claims(&self, audience: &str) -> Value {
        let now = Timestamp::now().as_second();
        let created = text(&self.0["creationTimestamp"]).parse::<Timestamp>().unwrap();
        json!({
            "iss": "https://accounts.google.com", "aud": audience, "iat": now, "exp": now + 3600, "sub": "1", "email": ACCOUNT,
            "google": {"compute_engine": {
                "project_id": self.1, "project_number": 4242, "zone": "europe-west1-b", "instance_id": self.0["id"],
                "instance_name": self.name(), "instance_creation_timestamp": created.as_second(),
            }},
        })
    }

    /// A request for both certificates, whose proof `sign` makes from the right claims.
    pub fn request_with(&self, sign: impl FnOnce(Value) -> String) -> Value {
        let request =
            json!({"authorizer": "gce", "joinSecret": SECRET, "clientCsr": ANY_CSR.pem, "servingCsr": ANY_CSR.pem});
        with(&request, json!({"proof": sign(self.claims(&binding("prod", &request)))}))
    }

    pub fn request(&self) -> Value {
        self.request_with(|claims| KEYS[0].sign("first", &claims))
    }

    pub fn join(&self, server: &Server) -> Call {
        server.join(&self.request()).from(self.address())
    }
}

#[derive(Default)]
pub struct State {
    /// The API's resources, by their path under `/compute/v1/`, including any query.
    pub resources: BTreeMap<String, Value>,
    /// The published keys, or `None` to simulate an outage.
    pub keys: Option<Vec<Value>>,
    pub cache_control: &'static str,
    pub key_fetches: usize,
    pub failure: Option<(u16, String)>,
    pub calls: Vec<String>,
    pub access_token: String,
}

pub struct Google {
    pub double: Double,
    state: Arc<Mutex<State>>,
}

impl Google {
    /// Starts the doubles, and gives the world one rule, for `gce`, its project and its service account.
    pub fn serve(world: &mut World) -> Self {
        let keys = Some(vec![json!({"kty": "EC", "kid": "of-another-kind"}), KEYS[0].jwk.clone()]);
        let state = Arc::new(Mutex::new(State {
            keys,
            cache_control: "max-age=604800",
            access_token: "ya29.a".into(),
            ..State::default()
        }));
        let shared = state.clone();
        let double = Double::start("127.0.0.1", move |head, _| {
            let mut state = shared.lock().unwrap();
            let (status, body) = answer(&mut state, head);
            (status, ([("cache-control", state.cache_control)], body))
        });
        world.environment.push(("GCE_METADATA_HOST", double.url.replace("http://", "")));
        let settings = json!({"jwksUrl": format!("{}/certs", double.url), "computeEndpoint": double.url});
        world.only("gce", settings, json!({"project": "acme", "serviceAccount": ACCOUNT}));
        Self { double, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// A VM that has just started, with a loopback address of its own.
    pub fn create(&self, changes: Value) -> Vm {
        let number = serial();
        let interface = json!({"network": format!("{API}/projects/host/global/networks/prod"), "networkIP": format!("127.2.{}.{}", number / 250, 1 + number % 250)});
        let vm = json!({
            "id": (u64::MAX - u64::from(number)).to_string(), "name": format!("vm-{number}"), "status": "RUNNING",
            "creationTimestamp": minutes_ago(1).strftime("%Y-%m-%dT%H:%M:%S.000-00:00").to_string(),
            "labels": {"cluster": "prod"}, "serviceAccounts": [{"email": ACCOUNT}], "networkInterfaces": [interface],
        });
        let vm = Vm(with(&vm, changes), "acme");
        self.set(&vm, json!({}));
        vm
    }

    /// Has the API describe the VM with these changes.
    pub fn set(&self, vm: &Vm, changes: Value) {
        let mut state = self.state();
        state.resources.insert(vm.path(), with(&vm.0, changes));
        state.resources.entry(format!("{}/referrers", vm.path())).or_insert(json!({}));
    }

    /// Lists the VM, on a second page, in a group such as `zones/Z/instanceGroups/N`.
    pub fn add_to_group(&self, vm: &Vm, group: &str, is_managed: bool) {
        let referrers = format!("{}/referrers", vm.path());
        let group = format!("projects/acme/{group}");
        let resources = &mut self.state().resources;
        resources.insert(
            format!("{referrers}?pageToken=2"),
            json!({"items": [{"referenceType": "MEMBER_OF", "referrer": format!("{API}/{group}")}]}),
        );
        resources.insert(referrers, json!({"nextPageToken": "2"}));
        if is_managed {
            resources.insert(group.replace("instanceGroups", "instanceGroupManagers"), json!({"instanceGroup": group}));
        }
    }

    /// The metadata server as the VM sees it.
    pub fn metadata_of(&self, host: &str, vm: &Vm) -> Double {
        let vm = vm.clone();
        Double::start(host, move |head, _| {
            let query: BTreeMap<_, _> = pairs(head.uri.query().unwrap_or("")).into_iter().collect();
            if let Some(field @ ("id" | "name")) = head.uri.path().strip_prefix("/computeMetadata/v1/instance/") {
                return (200, text(&vm.0[field]).to_owned());
            }
            if header(head, "metadata-flavor") != "Google"
                || head.uri.path() != "/computeMetadata/v1/instance/service-accounts/default/identity"
            {
                return (403, String::new());
            }
            let format = if query["format"] == "full" { json!({}) } else { json!({"google": null}) };
            (200, KEYS[0].sign("first", &with(&vm.claims(&query["audience"]), format)))
        })
    }
}

pub fn error(status: u16, message: &str) -> (u16, String) {
    (status, json!({"error": {"code": status, "message": message}}).to_string())
}

fn answer(state: &mut State, head: &Parts) -> (u16, String) {
    let target = head.uri.path_and_query().unwrap().as_str().trim_end_matches('?');
    if target == "/certs" {
        state.key_fetches += 1;
        return state.keys.as_ref().map_or((503, String::new()), |keys| (200, json!({"keys": keys}).to_string()));
    } else if target == "/computeMetadata/v1/instance/service-accounts/default/token"
        && header(head, "metadata-flavor") == "Google"
    {
        return (200, json!({"access_token": state.access_token, "expires_in": 3599}).to_string());
    }
    let path = target.trim_start_matches("/compute/v1/");
    state.calls.push(path.to_owned());
    if header(head, "authorization") != format!("Bearer {}", state.access_token) {
        return error(401, "Invalid Credentials");
    }
    let found = state.resources.get(path).map_or(error(404, "not found"), |resource| (200, resource.to_string()));
    state.failure.clone().unwrap_or(found)
}
