package controlplane

import (
	"crypto"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"time"

	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
)

// pki is the directory of keys and certificates. etcd has an authority of its own,
// so that no credential for the API server opens the database.
type pki string

func (p pki) cert(name string) string { return filepath.Join(string(p), name+".crt") }
func (p pki) key(name string) string  { return filepath.Join(string(p), name+".key") }

func (p pki) ensure() error {
	if err := os.MkdirAll(string(p), 0o700); err != nil {
		return err
	}
	if _, err := p.signer("service-account"); err != nil {
		return err
	}
	server, client := x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth
	return errors.Join(
		p.issue("ca", "apiserver", nil, server),
		p.issue("ca", "admin", []string{"system:masters"}, client),
		p.issue("etcd-ca", "etcd", nil, server, client))
}

// signer loads a private key, which it first creates if there is none.
func (p pki) signer(name string) (crypto.Signer, error) {
	if _, err := os.Stat(p.key(name)); errors.Is(err, fs.ErrNotExist) {
		data, err := keyutil.MakeEllipticPrivateKeyPEM()
		if err != nil {
			return nil, err
		}
		if err := writePrivate(p.key(name), data); err != nil {
			return nil, err
		}
	}
	key, err := keyutil.PrivateKeyFromFile(p.key(name))
	if err != nil {
		return nil, err
	}
	signer, ok := key.(crypto.Signer)
	if !ok {
		return nil, fmt.Errorf("%s cannot sign", p.key(name))
	}
	return signer, nil
}

func (p pki) authority(name string) (*x509.Certificate, crypto.Signer, error) {
	key, err := p.signer(name)
	if err != nil {
		return nil, nil, err
	}
	if _, err := os.Stat(p.cert(name)); errors.Is(err, fs.ErrNotExist) {
		cert, err := certutil.NewSelfSignedCACert(certutil.Config{
			CommonName: "kubeshard-" + name, NotBefore: time.Now().Add(-time.Hour),
		}, key)
		if err != nil {
			return nil, nil, err
		}
		return cert, key, p.writeCert(name, cert.Raw)
	}
	certs, err := certutil.CertsFromFile(p.cert(name))
	if err != nil {
		return nil, nil, err
	}
	return certs[0], key, nil
}

func (p pki) issue(authority, name string, groups []string, usages ...x509.ExtKeyUsage) error {
	ca, caKey, err := p.authority(authority)
	if err != nil {
		return err
	}
	key, err := p.signer(name)
	if err != nil {
		return err
	}
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject:     pkix.Name{CommonName: name, Organization: groups},
		DNSNames:    []string{"localhost"},
		IPAddresses: []net.IP{net.ParseIP(loopback)},
		NotBefore:   time.Now().Add(-time.Hour),
		NotAfter:    time.Now().AddDate(1, 0, 0),
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: usages,
	}, ca, key.Public(), caKey)
	if err != nil {
		return err
	}
	return p.writeCert(name, der)
}

func (p pki) writeCert(name string, der []byte) error {
	data, err := certutil.EncodeCertificates(&x509.Certificate{Raw: der})
	if err != nil {
		return err
	}
	return writePrivate(p.cert(name), data)
}

func (p pki) clientTLS(authority, name string) (*tls.Config, error) {
	roots, err := certutil.NewPool(p.cert(authority))
	if err != nil {
		return nil, err
	}
	pair, err := tls.LoadX509KeyPair(p.cert(name), p.key(name))
	return &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{pair}}, err
}
