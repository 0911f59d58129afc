// Package api holds the example's custom resources. After a change, run `make example`.
//
// +groupName=sites.example.kubeshard.io
// +versionName=v1
// +kubebuilder:object:generate=true
package api

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// GroupVersion is that of Site and Authority.
var GroupVersion = schema.GroupVersion{Group: "sites.example.kubeshard.io", Version: "v1"}

// AddToScheme registers the types.
func AddToScheme(scheme *runtime.Scheme) error {
	scheme.AddKnownTypes(GroupVersion, &Site{}, &SiteList{}, &Authority{}, &AuthorityList{})
	metav1.AddToGroupVersion(scheme, GroupVersion)
	return nil
}

// +kubebuilder:object:root=true
// +kubebuilder:subresource:status
// +kubebuilder:printcolumn:name=Fingerprint,type=string,JSONPath=.status.fingerprint

// Site is a tenant's web site, which is served with a key of its own and an Authority's certificate.
type Site struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`
	Spec              SiteSpec `json:"spec"`
	// +optional
	Status Status `json:"status,omitzero"`
}

// SiteSpec is what is wanted.
type SiteSpec struct {
	// KeySecret names a Secret in the Site's namespace.
	KeySecret string `json:"keySecret"`
	Authority string `json:"authority"`
}

// Status is what has been done.
type Status struct {
	// Fingerprint is a digest of the Secrets that are in use. It is empty if one is missing.
	Fingerprint string `json:"fingerprint,omitempty"`
}

// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Cluster
// +kubebuilder:subresource:status
// +kubebuilder:printcolumn:name=Fingerprint,type=string,JSONPath=.status.fingerprint

// Authority is a certificate authority that Sites of any namespace may use.
type Authority struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`
	Spec              AuthoritySpec `json:"spec"`
	// +optional
	Status Status `json:"status,omitzero"`
}

// AuthoritySpec names the Secret with the certificate.
type AuthoritySpec struct {
	Namespace string `json:"namespace"`
	Secret    string `json:"secret"`
}

// +kubebuilder:object:root=true

// SiteList is a list of Sites.
type SiteList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`
	Items           []Site `json:"items"`
}

// +kubebuilder:object:root=true

// AuthorityList is a list of Authorities.
type AuthorityList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`
	Items           []Authority `json:"items"`
}
