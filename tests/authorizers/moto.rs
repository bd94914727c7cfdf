//! The AWS code against moto, in case our own double shares our mistakes.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::support::aws::{Imds, Instance};
use crate::support::moto::{ACCOUNT, Moto, element};
use crate::support::*;

#[test]
#[ignore = "needs moto: use tests/run"]
fn ec2_gives_every_fact_that_a_rule_can_match() {
    let moto = Moto::start();
    let ec2 = |form: &str| moto.query("ec2", &format!("Version=2016-11-15&Action={form}"));
    let vpc = element(&ec2("CreateVpc&CidrBlock=127.9.0.0/16"), "vpcId");
    let subnet = element(
        &ec2(&format!("CreateSubnet&VpcId={vpc}&CidrBlock=127.9.0.0/24&AvailabilityZone=eu-west-1b")),
        "subnetId",
    );
    moto.query("iam", "Version=2010-05-08&Action=CreateInstanceProfile&InstanceProfileName=nodes.prod");
    let launch = |cluster: &str| {
        let reply = ec2(&format!(
            "RunInstances&MinCount=1&MaxCount=1&ImageId=ami-0abc&SubnetId={subnet}&IamInstanceProfile.Name=nodes.prod\
             &TagSpecification.1.ResourceType=instance&TagSpecification.1.Tag.1.Key=KubernetesCluster\
             &TagSpecification.1.Tag.1.Value={cluster}"
        ));
        let [id, address, dns_name] =
            ["instanceId", "privateIpAddress", "privateDnsName"].map(|name| element(&reply, name));
        Instance { id, address, dns_name, account: ACCOUNT.into(), ..Instance::new() }
    };
    let ours = launch("prod");
    let theirs = launch("staging");

    let mut world = World::standalone();
    world.environment.push(("AWS_ENDPOINT_URL_EC2", moto.url.clone()));
    world.rule(
        0,
        json!({"match": {
            "account": ACCOUNT, "region": "eu-west-1", "vpc": vpc, "subnet": subnet, "image": "ami-0abc",
            "instanceProfile": "nodes.prod", "tags": {"KubernetesCluster": "prod"},
        }}),
    );
    let server = world.start();
    let unknown = Instance { account: ACCOUNT.into(), ..Instance::new() };
    let replies = at_once([&ours, &theirs, &unknown].map(|instance| server.join_as(instance)), http::Call::send);
    let reply = replies[0].ok();
    assert_eq!(reply["nodeName"], ours.dns_name);
    assert_eq!(reply["providerId"], format!("aws:///eu-west-1b/{}", ours.id));
    assert_eq!(
        pki::alternative_names(text(&reply["servingCertificate"])),
        [ours.dns_name.clone(), ours.address.clone()]
    );
    replies[1].problem("403 no-rule-matched");
    replies[2].problem("503 machine-not-ready");
    server.refuses(server.join(&ours.request()).from(&theirs.address), "403 wrong-source-address");

    ec2(&format!("StopInstances&InstanceId.1={}", ours.id));
    server.refuses(server.join_as(&ours), "503 machine-not-ready");
    ec2(&format!("TerminateInstances&InstanceId.1={}", ours.id));
    server.refuses(server.join_as(&ours), "403 machine-gone");
}

/// Makes a role in the default account, or in the one that `key` belongs to.
fn create_role(moto: &Moto, key: &str, name: &str) {
    let trust = json!({"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Principal": {"AWS": "*"}, "Action": "sts:AssumeRole"}]});
    let call = moto.service("iam", key).args(["--data-urlencode", &format!("AssumeRolePolicyDocument={trust}")]);
    assert_eq!(call.post(format!("Version=2010-05-08&Action=CreateRole&RoleName={name}")).send().status, 200);
}

fn assume(moto: &Moto, arn: &str, session: &str) -> [String; 3] {
    let reply =
        moto.query("sts", &format!("Version=2011-06-15&Action=AssumeRole&RoleArn={arn}&RoleSessionName={session}"));
    ["AccessKeyId", "SecretAccessKey", "SessionToken"].map(|name| element(&reply, name))
}

#[test]
#[ignore = "needs moto: use tests/run"]
fn sts_accepts_node_joins_signature_with_authentication_on() {
    let moto = Moto::start();
    let mut world = World::standalone();
    let instance = world.launch(|it| (it.account, it.address) = (ACCOUNT.into(), "127.0.0.1".into()));
    create_role(&moto, "test", "nodes");
    let credentials = assume(&moto, &format!("arn:aws:iam::{ACCOUNT}:role/nodes"), &instance.id);
    assert_eq!(moto.call("/moto-api/reset-auth").header("Content-Type: text/plain").post("0").send().status, 200);

    world.environment.push(("AWS_ENDPOINT_URL_STS", moto.url.clone()));
    world.only("aws-sts", json!({}), json!({"account": ACCOUNT, "role": "nodes"}));
    let server = world.start();
    let imds = Imds::start("127.0.0.1", &instance);
    let join = |credentials: &[String; 3]| {
        imds.grant(Some("nodes"), credentials);
        let mut join = server.node_join("node", "--authorizer aws-sts --aws-role instance-profile --timeout 20s");
        join.env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &imds.double.url).run()
    };
    assert_has!(join(&[credentials[0].clone(), "wrong".into(), credentials[2].clone()]).exits(3), "invalid-proof");
    assert_has!(join(&credentials).exits(0), instance.dns_name);
}

#[test]
#[ignore = "needs moto: use tests/run"]
fn another_accounts_instance_is_looked_up_through_its_role() {
    let moto = Moto::start();
    let mut world = World::standalone();
    let account = "444455556666";
    let arn = format!("arn:aws:iam::{account}:role/describer");
    let launch = "Version=2016-11-15&Action=RunInstances&MinCount=1&MaxCount=1&ImageId=ami-0abc";
    let reply = moto.service("ec2", &assume(&moto, &arn, "setup")[0]).post(launch).send();
    let instance = Instance { id: element(&reply, "instanceId"), account: account.into(), ..Instance::new() };

    world.environment.extend([("AWS_ENDPOINT_URL_EC2", moto.url.clone()), ("AWS_ENDPOINT_URL_STS", moto.url.clone())]);
    let server = world.rule(0, json!({"match": {"account": [ACCOUNT, account]}, "sourceAddress": "any"})).start();
    assert_has!(server.refuses(server.join_as(&instance), "503 machine-not-ready")["cause"], "`accounts`");
    drop(server);
    let server = world
        .configure(json!({"authorizers": {"aws": {"accounts": {account: {"roleArn": arn, "externalId": "prod"}}}}}))
        .start();
    assert_has!(server.join_as(&instance).send().ok()["providerId"], instance.id);
}

/// A key in KMS, and a CA certificate for it under the world's CA.
fn kms_signer(moto: &Moto, world: &World, spec: &str) -> Value {
    let kms = |action: &str, body: Value| {
        let call = moto.service("kms", "test").header(&format!("X-Amz-Target: TrentService.{action}"));
        call.header("Content-Type: application/x-amz-json-1.1").post(body.to_string()).send().ok()
    };
    let arn = kms("CreateKey", json!({"KeyUsage": "SIGN_VERIFY", "KeySpec": spec}))["KeyMetadata"]["Arn"].take();
    let public = BASE64_STANDARD.decode(text(&kms("GetPublicKey", json!({"KeyId": arn}))["PublicKey"])).unwrap();
    let key_file = world.path("public.pem");
    let cert_file = world.path(&unique("kms.crt"));
    write(&key_file, pem::encode(&pem::Pem::new("PUBLIC KEY", public)));
    write(world.path("ca.ext"), "basicConstraints=critical,CA:TRUE\nkeyUsage=critical,keyCertSign\n");
    let [key, extensions, ca, ca_key] =
        [&key_file, &world.path("ca.ext"), &world.ca.cert, &world.ca.key].map(|path| path.display().to_string());
    write(
        &cert_file,
        pki::openssl(
            &format!(
                "x509 -new -subj /CN=kms -days 90 -force_pubkey {key} -extfile {extensions} -CA {ca} -CAkey {ca_key}"
            ),
            "",
        ),
    );
    json!({"signer": {"local": null, "awsKms": {"certFile": cert_file, "keyId": arn}}})
}

#[test]
#[ignore = "needs moto: use tests/run"]
fn kms_signs_with_each_kind_of_key_and_an_outage_is_a_retry() {
    let moto = Moto::start();
    let mut world = World::standalone();
    world.environment.push(("AWS_ENDPOINT_URL_KMS", moto.url.clone()));
    let signers = ["RSA_2048", "ECC_NIST_P256", "ECC_NIST_P384"].map(|spec| kms_signer(&moto, &world, spec));
    for signer in &signers {
        let own_certificate = json!({"tls": {"certFile": null, "keyFile": null, "names": "127.0.0.1"}});
        let server = world.start_from(&with(&with(&world.config, signer.clone()), own_certificate).to_string());
        let reply = server.join_as(&world.launch(|_| {})).send().ok();
        assert!(pki::verifies(text(&reply["clientCertificate"]), &world.ca.cert, "sslclient"));
        assert!(pki::verifies(text(&reply["servingCertificate"]), &world.ca.cert, "sslserver"));
    }
    let other_key = kms_signer(&moto, &world, "ECC_NIST_P256")["signer"]["awsKms"]["keyId"].take();
    assert_has!(
        world.start_error(with(&signers[1], json!({"signer": {"awsKms": {"keyId": other_key}}}))),
        "is not the key of"
    );

    drop(moto);
    world.configure(signers[1].clone());
    let server = world.start_from(&world.config.to_string());
    assert_has!(server.call("/readyz").send().body, "key has not worked yet");
    assert_has!(server.refuses(server.join(&world::named("a")), "503 signer-unavailable")["cause"], "kms:Sign");
}
