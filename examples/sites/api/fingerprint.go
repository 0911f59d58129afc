package api

import (
	"crypto/sha256"
	"fmt"
)

// DataKey is the entry of a Secret that holds a key or a certificate.
const DataKey = "pem"

// Fingerprint returns the Status.Fingerprint for the contents of some Secrets.
func Fingerprint(contents ...[]byte) string {
	digest := sha256.New()
	for _, content := range contents {
		if len(content) == 0 {
			return ""
		}
		digest.Write(content)
	}
	return fmt.Sprintf("%.8x", digest.Sum(nil))
}
