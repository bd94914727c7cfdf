#!/bin/sh
# Gives a control-plane node that kubeadm set up its CAs, and restarts its components. Run it as root. It can be repeated.
#
# Usage: use-cas.sh SIGNING [OTHER]
#
# Each argument is the NAME of /etc/kubernetes/pki/NAME.crt. The first CA signs, with NAME.key, and both are trusted.
set -eu
cd /etc/kubernetes/pki

# Check everything before anything changes.
for name in "${1:?give the name of the CA that signs}" "$@"; do
    [ "$name" != ca ] || { echo "ca.crt is replaced, so copy it to another name first" >&2; exit 1; }
    openssl x509 -noout -in "$name.crt"
done
key=$(openssl pkey -pubout -in "$1.key")
[ "$key" = "$(openssl x509 -noout -pubkey -in "$1.crt")" ] || { echo "$1.key is not the key of $1.crt" >&2; exit 1; }
openssl verify -CAfile ca.crt "$1.crt" >/dev/null || { echo "$1.crt must be trusted before it signs" >&2; exit 1; }
bundle=$(for name; do openssl x509 -in "$name.crt"; done)
echo "$bundle" | openssl verify -CAfile /dev/stdin apiserver.crt >/dev/null ||
    { echo "that would drop the CA that signs now; name it too" >&2; exit 1; }

# The files are written in place, since pods have them mounted. kubeadm signs with the first CA in ca.crt.
echo "$bundle" >ca.crt
cat "$1.key" >ca.key

# The controller manager does not start if its signing file has two certificates.
signing_file=$PWD/ca.crt
[ $# = 1 ] || signing_file=$PWD/$1.crt
manifest=../manifests/kube-controller-manager.yaml
sed "s|\(--cluster-signing-cert-file=\).*|\1$signing_file|" $manifest >../manifest.new

kubeadm certs renew all

# kubeadm does not renew the kubelet's certificates.
for pair in /var/lib/kubelet/pki/kubelet-*-current.pem; do
    if [ -f "$pair" ] && ! openssl verify -CAfile "$1.crt" "$pair" >/dev/null 2>&1; then
        renewed=$(openssl x509 -x509toreq -copy_extensions copy -in "$pair" -key "$pair" |
            openssl x509 -req -copy_extensions copy -days 365 -CA "$1.crt" -CAkey ca.key && openssl pkey -in "$pair")
        echo "$renewed" >"$pair"
    fi
done

with_cas="s|\(certificate-authority-data:\) [A-Za-z0-9+/=]*|\1 $(base64 -w0 ca.crt)|"
sed -i "$with_cas" ../*.conf

mv ../manifest.new $manifest
# An API server can take a minute to end by itself, while watches are open.
pkill -KILL -f '^kube-(apiserver|controller-manager|scheduler) ' || true
systemctl restart kubelet

export KUBECONFIG=/etc/kubernetes/admin.conf
echo "Waiting for this node's API server"
flag() { sed -n "s/.*--$1=//p" ../manifests/kube-apiserver.yaml; }
address=$(flag advertise-address | sed 's/.*:.*/[&]/')
until kubectl --server "https://$address:$(flag secure-port)" get --raw /readyz >/dev/null 2>&1; do sleep 2; done

# `kubeadm join` with a token takes the CAs from here.
kubectl -n kube-public get configmap cluster-info -o yaml | sed "$with_cas" | kubectl replace -f -
