//! A double of GetCallerIdentity. It checks signatures with AWS's own library, which is independent of our signer.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use aws_sigv4::http_request::{
    SignableBody, SignableRequest, SignatureLocation, SigningInstructions, SigningSettings, sign,
};
use aws_sigv4::sign::v4::SigningParams;
use axum::http::request::Parts;

use super::aws::{ACCOUNT, Instance};
use super::double::{Double, header, pairs};
use super::pki::ANY_CSR;
use super::{SECRET, Timestamp, Value, World, binding, json, serial, with};

const BODY: &str = "Action=GetCallerIdentity&Version=2011-06-15";
pub const DATE: &str = "%Y%m%dT%H%M%SZ";

/// Access key ID, secret key and session token.
pub type Credentials = [String; 3];

#[derive(Default)]
pub struct State {
    /// Credentials and ARN, by access key ID.
    sessions: HashMap<String, (Credentials, String)>,
    pub failure: Option<(u16, String)>,
    /// The `Host` of each call.
    pub calls: Vec<String>,
}

pub struct Sts {
    pub double: Double,
    state: Arc<Mutex<State>>,
}

impl Sts {
    /// Starts the double, and gives the world one rule, for `aws-sts` and its account.
    pub fn serve(world: &mut World) -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let shared = state.clone();
        let double = Double::start(&world.host, move |head, body| {
            let mut state = shared.lock().unwrap();
            state.calls.push(header(head, "host").to_owned());
            let arn = match signer(&state, head, &body) {
                Ok(arn) => arn,
                Err(refusal) => return refusal,
            };
            state.failure.clone().unwrap_or_else(|| (200, identity(&arn)))
        });
        world.environment.push(("AWS_ENDPOINT_URL_STS", double.url.clone()));
        world.only("aws-sts", json!({}), json!({"account": ACCOUNT}));
        Self { double, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn session(&self, arn: &str) -> Credentials {
        let number = serial();
        let credentials = [format!("ASIA{number}"), format!("secret/{number}"), format!("session+token/{number}==")];
        self.accept(&credentials, arn);
        credentials
    }

    pub fn accept(&self, credentials: &Credentials, arn: &str) {
        self.state().sessions.insert(credentials[0].clone(), (credentials.clone(), arn.to_owned()));
    }

    pub fn session_of(&self, instance: &Instance, role: &str) -> Credentials {
        self.session(&format!("arn:aws:sts::{}:assumed-role/{role}/{}", instance.account, instance.id))
    }
}

/// A request whose proof was signed with `credentials`, at `date`, for `cluster`.
pub fn request(credentials: &Credentials, region: &str, date: Timestamp, cluster: &str) -> Value {
    prove(&json!({"joinSecret": SECRET, "clientCsr": ANY_CSR.pem}), credentials, region, date, cluster)
}

/// The same, for these CSRs and this secret.
pub fn prove(request: &Value, credentials: &Credentials, region: &str, date: Timestamp, cluster: &str) -> Value {
    let host = format!("sts.{region}.amazonaws.com");
    let date = date.strftime(DATE).to_string();
    let binding = binding(cluster, request);
    let headers = [
        ("content-type", "application/x-www-form-urlencoded"),
        ("host", &host),
        ("x-amz-date", &date),
        ("x-node-authorizer-binding", &binding),
    ];
    let proof = json!({
        "region": region, "accessKeyId": credentials[0], "sessionToken": credentials[2], "date": date,
        "signatures": {&host: signature(credentials, region, &headers)},
    });
    with(request, json!({"authorizer": "aws-sts", "proof": proof.to_string()}))
}

/// The ARN of whoever signed a POST, or a presigned GET.
fn signer(state: &State, head: &Parts, body: &str) -> Result<String, (u16, String)> {
    let query: HashMap<_, _> = pairs(head.uri.query().unwrap_or("")).into_iter().collect();
    let authorization: Vec<_> = header(head, "authorization").split(['=', ',']).collect();
    let [credential, names, given] = match authorization[..] {
        [_, credential, _, names, _, given] => [credential, names, given],
        _ => ["Credential", "SignedHeaders", "Signature"].map(|name| query[&format!("X-Amz-{name}")].as_str()),
    };
    let [key, _, region, ..] = credential.split('/').collect::<Vec<_>>()[..] else { panic!("{credential}") };
    let (credentials, arn) = state.sessions.get(key).ok_or(error(403, "InvalidClientTokenId", ""))?;
    let headers: Vec<_> = names.split(';').map(|name| (name, header(head, name))).collect();
    let is_valid = if query.is_empty() {
        body == BODY && given == signature(credentials, region, &headers)
    } else {
        let url = presigned_url(credentials, region, &query["X-Amz-Date"], &headers);
        head.method == "GET" && query == pairs(url.split_once('?').unwrap().1).into_iter().collect()
    };
    let mismatch = error(403, "SignatureDoesNotMatch", &format!("The canonical string was {headers:?}"));
    is_valid.then(|| arn.clone()).ok_or(mismatch)
}

fn value<'a>(headers: &[(&str, &'a str)], name: &str) -> &'a str {
    headers.iter().find(|(other, _)| *other == name).unwrap().1
}

/// The signature of a POST with these headers.
pub fn signature(credentials: &Credentials, region: &str, headers: &[(&str, &str)]) -> String {
    let url = format!("https://{}/", value(headers, "host"));
    let own = headers.iter().copied().filter(|(name, _)| !name.starts_with("x-amz-"));
    let request = SignableRequest::new("POST", url, own, SignableBody::Bytes(BODY.as_bytes())).unwrap();
    sign_with(credentials, region, value(headers, "x-amz-date"), SigningSettings::default(), request).1
}

pub fn presigned_url(credentials: &Credentials, region: &str, date: &str, headers: &[(&str, &str)]) -> String {
    let url = format!("https://{}/?{BODY}", value(headers, "host"));
    let request = SignableRequest::new("GET", &url, headers.iter().copied(), SignableBody::Bytes(b"")).unwrap();
    let mut settings = SigningSettings::default();
    settings.signature_location = SignatureLocation::QueryParams;
    settings.expires_in = Some(Duration::from_secs(900));
    let (instructions, _) = sign_with(credentials, region, date, settings, request);
    reqwest::Url::parse_with_params(&url, instructions.params()).unwrap().into()
}

fn sign_with(
    [key, secret, token]: &Credentials,
    region: &str,
    date: &str,
    settings: SigningSettings,
    request: SignableRequest,
) -> (SigningInstructions, String) {
    let date = jiff::civil::DateTime::strptime(DATE, date).unwrap().to_zoned(jiff::tz::TimeZone::UTC).unwrap();
    let identity = aws_credential_types::Credentials::new(key, secret, Some(token.clone()), None, "test").into();
    let params = SigningParams::builder().identity(&identity).region(region).name("sts").time(date.timestamp().into());
    sign(request, &params.settings(settings).build().unwrap().into()).unwrap().into_parts()
}

pub fn identity(arn: &str) -> String {
    let account = arn.split(':').nth(4).unwrap();
    format!(
        "<GetCallerIdentityResponse xmlns=\"https://sts.amazonaws.com/doc/2011-06-15/\">\n <GetCallerIdentityResult>\
         <Arn>{arn}</Arn><Account>{account}</Account></GetCallerIdentityResult></GetCallerIdentityResponse>"
    )
}

pub fn error(status: u16, code: &str, message: &str) -> (u16, String) {
    (status, format!("<ErrorResponse><Error><Code>{code}</Code><Message>{message}</Message></Error></ErrorResponse>"))
}
