//! A double of GetCallerIdentity. It checks signatures with AWS's own library, which is independent of our signer.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;

use super::aws::{ACCOUNT, Instance};
use super::double::{Double, header};
use super::pki::ANY_CSR;
use super::{SECRET, Timestamp, Value, World, binding, json, serial, with};

const BODY: &str = "Action=GetCallerIdentity&Version=2011-06-15";
const DATE: &str = "%Y%m%dT%H%M%SZ";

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
            let parts: Vec<_> = header(head, "authorization").split(['=', ',', '/']).collect();
            let [_, key, _, region, _, _, _, names, _, given] = parts[..] else { panic!("{parts:?}") };
            let Some((credentials, arn)) = state.sessions.get(key) else {
                return error(403, "InvalidClientTokenId", "");
            };
            let headers: Vec<_> = names.split(';').map(|name| (name, header(head, name))).collect();
            if body != BODY || given != signature(credentials, region, &headers) {
                return error(403, "SignatureDoesNotMatch", &format!("The canonical string was {headers:?}"));
            }
            state.failure.clone().unwrap_or_else(|| (200, identity(arn)))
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
        self.state().sessions.insert(credentials[0].clone(), (credentials.clone(), arn.to_owned()));
        credentials
    }

    pub fn session_of(&self, instance: &Instance, role: &str) -> Credentials {
        self.session(&format!("arn:aws:sts::{}:assumed-role/{role}/{}", instance.account, instance.id))
    }
}

/// A request whose proof was signed with `credentials`, at `date`, for `cluster`.
pub fn request(credentials: &Credentials, region: &str, date: Timestamp, cluster: &str) -> Value {
    let request = json!({"authorizer": "aws-sts", "joinSecret": SECRET, "clientCsr": ANY_CSR.pem});
    let host = format!("sts.{region}.amazonaws.com");
    let date = date.strftime(DATE).to_string();
    let binding = binding(cluster, &request);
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
    with(&request, json!({"proof": proof.to_string()}))
}

fn signature([key, secret, token]: &Credentials, region: &str, headers: &[(&str, &str)]) -> String {
    let value = |name: &str| headers.iter().find(|(other, _)| *other == name).unwrap().1;
    let date =
        jiff::civil::DateTime::strptime(DATE, value("x-amz-date")).unwrap().to_zoned(jiff::tz::TimeZone::UTC).unwrap();
    let identity = aws_credential_types::Credentials::new(key, secret, Some(token.clone()), None, "test").into();
    let params = SigningParams::builder().identity(&identity).region(region).name("sts").time(date.timestamp().into());
    let params = params.settings(SigningSettings::default()).build().unwrap().into();
    let own = headers.iter().copied().filter(|(name, _)| !name.starts_with("x-amz-"));
    let request =
        SignableRequest::new("POST", format!("https://{}/", value("host")), own, SignableBody::Bytes(BODY.as_bytes()));
    sign(request.unwrap(), &params).unwrap().signature().to_owned()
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
