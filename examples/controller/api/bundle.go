// Package api holds the example's custom resource. After a change, run `make example`.
//
// +groupName=example.kubeshard.io
// +versionName=v1
// +kubebuilder:object:generate=true
package api

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// GroupVersion is that of Bundle.
var GroupVersion = schema.GroupVersion{Group: "example.kubeshard.io", Version: "v1"}

// AddToScheme registers the types.
func AddToScheme(scheme *runtime.Scheme) error {
	scheme.AddKnownTypes(GroupVersion, &Bundle{}, &BundleList{})
	metav1.AddToGroupVersion(scheme, GroupVersion)
	return nil
}

// +kubebuilder:object:root=true
// +kubebuilder:subresource:status
// +kubebuilder:printcolumn:name=Copies,type=integer,JSONPath=.spec.copies
// +kubebuilder:printcolumn:name=Generation,type=integer,JSONPath=.metadata.generation
// +kubebuilder:printcolumn:name=Observed,type=integer,JSONPath=.status.observedGeneration

// Bundle asks for some ConfigMaps that hold a message.
type Bundle struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`
	Spec              BundleSpec `json:"spec"`
	// +optional
	Status BundleStatus `json:"status,omitzero"`
}

// BundleSpec is what is wanted.
type BundleSpec struct {
	// +optional
	// +kubebuilder:default=1
	// +kubebuilder:validation:Minimum=0
	// +kubebuilder:validation:Maximum=100
	Copies  int    `json:"copies"`
	Message string `json:"message,omitempty"`
}

// BundleStatus is what has been done.
type BundleStatus struct {
	ObservedGeneration int64 `json:"observedGeneration,omitempty"`
}

// +kubebuilder:object:root=true

// BundleList is a list of Bundles.
type BundleList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`
	Items           []Bundle `json:"items"`
}
