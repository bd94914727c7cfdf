//! A signed GetCallerIdentity call whose parts have been checked, and the HTTP request that we build from them.

use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use reqwest::{Client, RequestBuilder, Url};

use super::signed_call::{BODY, DATE_FORMAT, Proof};
use crate::authorizers::aws::schema::is_region;
use crate::wire::Refusal;

pub const ALGORITHM: &str = "AWS4-HMAC-SHA256";

/// The headers that nodeup signs, in a POST and in a presigned URL.
pub const NODEUP_SIGNED: &str = "content-length;content-type;host;x-amz-date;x-amz-security-token;x-kops-request-sha";
pub const NODEUP_PRESIGNED: &str = "host;x-kops-request-sha";
pub const NODEUP_CONTENT_TYPE: &str = "application/x-www-form-urlencoded; charset=utf-8";

/// How far a proof's date may be from our clock. STS itself allows 15 minutes.
const LARGEST_SKEW: SignedDuration = SignedDuration::from_mins(5);

const LARGEST_PROOF: usize = 16 << 10;

pub struct Call {
    proof: Proof,
    form: Form,
}

/// Which of three fixed requests the machine signed.
pub enum Form {
    NodeJoin,
    NodeupPost,
    NodeupPresigned { expires: Option<u32> },
}

impl Call {
    /// Reads a proof that `node-join` made.
    pub fn read(text: &str) -> Result<Self, Refusal> {
        let proof = (text.len() <= LARGEST_PROOF).then(|| serde_json::from_str::<Proof>(text).ok()).flatten();
        Self::new(proof.ok_or_else(|| Refusal::invalid_proof("it is not the JSON of a signed call"))?, Form::NodeJoin)
    }

    pub fn new(proof: Proof, form: Form) -> Result<Self, Refusal> {
        let is_made_of = |text: &str, more: &[u8]| {
            !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || more.contains(&byte))
        };
        if !is_region(&proof.region)
            || !is_made_of(&proof.access_key_id, b"")
            || !is_made_of(proof.session_token.expose(), b"+/=_-.")
        {
            return Err(Refusal::invalid_proof("its region, access key ID or session token is not one"));
        }
        let signed_at = DateTime::strptime(DATE_FORMAT, &proof.date).and_then(|date| TimeZone::UTC.to_timestamp(date));
        let signed_at = signed_at.ok().filter(|at| at.strftime(DATE_FORMAT).to_string() == proof.date);
        let signed_at = signed_at.ok_or_else(|| Refusal::invalid_proof("its date is not one"))?;
        let now = Timestamp::now();
        if now.duration_since(signed_at).abs() > LARGEST_SKEW {
            return Err(Refusal::clock_skew(format_args!("The call was signed at {signed_at}"), now));
        }
        Ok(Self { proof, form })
    }

    pub fn proof(&self) -> &Proof {
        &self.proof
    }

    /// Builds the call for STS's regional host, or for `endpoint` in its place. We compute `binding` ourselves, so a
    /// signature over any other binding fails.
    pub fn to_request(
        &self,
        client: &Client,
        endpoint: Option<&Url>,
        is_dual_stack: bool,
        binding: &str,
    ) -> Result<RequestBuilder, Refusal> {
        let proof = &self.proof;
        let [usual, dual_stack] = proof.endpoints().1;
        // node-join signs for both hosts, and nodeup for only one.
        let prefers_dual_stack = match self.form {
            Form::NodeJoin => is_dual_stack,
            Form::NodeupPost | Form::NodeupPresigned { .. } => proof.signatures.contains_key(&dual_stack),
        };
        let host = if prefers_dual_stack { dual_stack } else { usual };
        let signature = proof.signatures.get(&host).map(|signature| signature.expose());
        let signature = signature.filter(|signature| signature.len() == 64 && hex::decode(signature).is_ok());
        let signature = signature.ok_or_else(|| Refusal::invalid_proof(format!("it has no signature for {host}")))?;

        let url = endpoint.map_or_else(|| format!("https://{host}/"), Url::to_string);
        let credential = format!("{}/{}", proof.access_key_id, proof.scope().join("/"));
        let token = proof.session_token.expose();
        let post = |signed: &str| {
            let value = format!("{ALGORITHM} Credential={credential}, SignedHeaders={signed}, Signature={signature}");
            client.post(&url).header("authorization", value).body(BODY)
        };
        let request = match self.form {
            Form::NodeJoin => {
                let headers = proof.headers(&host, binding).into_iter();
                return Ok(headers.fold(post(&proof.signed_headers()), |all, (name, value)| all.header(name, value)));
            }
            Form::NodeupPost => post(NODEUP_SIGNED)
                .header("content-type", NODEUP_CONTENT_TYPE)
                .header("x-amz-date", &proof.date)
                .header("x-amz-security-token", token),
            Form::NodeupPresigned { expires } => client
                .get(format!("{url}?{BODY}"))
                .query(&[
                    ("X-Amz-Algorithm", ALGORITHM),
                    ("X-Amz-Credential", &credential),
                    ("X-Amz-Date", &proof.date),
                    ("X-Amz-Security-Token", token),
                    ("X-Amz-SignedHeaders", NODEUP_PRESIGNED),
                    ("X-Amz-Signature", signature),
                ])
                .query(&[("X-Amz-Expires", expires)]),
        };
        Ok(request.header("host", &host).header("x-kops-request-sha", binding))
    }
}
