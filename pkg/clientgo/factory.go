package clientgo

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	shardinformer "github.com/kubeshard/kubeshard/pkg/informer"
)

// Selection is the objects that a factory is limited to. The zero value is all of them.
type Selection struct {
	Namespace string
	// TweakListOptions may set the label and field selectors.
	TweakListOptions func(*metav1.ListOptions)
}

func (s Selection) selectors() (options metav1.ListOptions) {
	if s.TweakListOptions != nil {
		s.TweakListOptions(&options)
	}
	return options
}

// apply is for the options of each request.
func (s Selection) apply(options *metav1.ListOptions) {
	selectors := s.selectors()
	options.LabelSelector, options.FieldSelector = selectors.LabelSelector, selectors.FieldSelector
}

func (s Selection) namespaceOf(mapping *meta.RESTMapping) string {
	if mapping.Scope.Name() == meta.RESTScopeNameNamespace {
		return s.Namespace
	}
	return ""
}

func (r *Replica) noteSelection(s Selection) {
	selectors := s.selectors()
	r.caches.noteSelection(fmt.Sprintf("%q %q %q", s.Namespace, selectors.LabelSelector, selectors.FieldSelector))
}

// Shard makes a new SharedInformerFactory hold the replica's namespaces, in every type of its clientset's scheme. The
// factory may be client-go's, or one generated for custom resources. It starts only the informers that are used.
//
// The factory's resync periods and its transform apply. It does not expose its namespace and its TweakListOptions, so
// give them again as the selection.
//
// A function that the program passes to the factory's InformerFor later is not called. If that has selectors of its
// own, first call Shard with those as the selection, and with an object of that type as only.
func Shard[Clientset any, NewFunc ~func(Clientset, time.Duration) cache.SharedIndexInformer](
	r *Replica, factory shardinformer.TypedFactory[NewFunc], scheme *runtime.Scheme, selection Selection,
	only ...runtime.Object,
) error {
	if err := checkSelection(factory, selection); err != nil {
		return err
	}
	r.noteSelection(selection)
	codecs := serializer.NewCodecFactory(scheme).WithoutConversion()
	for gvk := range scheme.AllKnownTypes() {
		example, _ := scheme.New(gvk) // It is known.
		_, isObject := example.(metav1.Object)
		isNamed := slices.ContainsFunc(only, func(obj runtime.Object) bool {
			return reflect.TypeOf(obj) == reflect.TypeOf(example)
		})
		if isObject && scheme.Recognizes(gvk.GroupVersion().WithKind(gvk.Kind+"List")) && (isNamed || len(only) == 0) {
			factory.InformerFor(example, func(_ Clientset, resync time.Duration) cache.SharedIndexInformer {
				return r.newInformer(example, resync, selection, r.typedConnector(gvk, example, codecs, selection))
			})
		}
	}
	return nil
}

// checkSelection refuses a selection that is seen to differ from that of a generated factory. Such informers would show
// the program objects that it has chosen not to work on.
func checkSelection[Factory any](factory Factory, selection Selection) error {
	fields := reflect.Indirect(reflect.ValueOf(factory))
	if fields.Kind() != reflect.Struct {
		return nil
	}
	if own := fields.FieldByName("namespace"); own.Kind() == reflect.String && own.String() != selection.Namespace {
		return fmt.Errorf("the factory is for the namespace %q, and the Selection for %q", own, selection.Namespace)
	}
	if own := fields.FieldByName("tweakListOptions"); own.Kind() == reflect.Func && !own.IsNil() &&
		selection.TweakListOptions == nil {
		return errors.New("the factory has TweakListOptions; give them again in the Selection")
	}
	return nil
}

func (r *Replica) typedConnector(
	gvk schema.GroupVersionKind, example runtime.Object, codecs runtime.NegotiatedSerializer, selection Selection,
) connector {
	return func() (*meta.RESTMapping, cache.ListerWatcherWithContext, error) {
		mapping, err := r.mapper.RESTMapping(gvk.GroupKind(), gvk.Version)
		if err != nil {
			return nil, nil, err
		}
		config := rest.CopyConfig(r.config)
		config.GroupVersion, config.NegotiatedSerializer, config.APIPath = new(gvk.GroupVersion()), codecs, "/apis"
		if gvk.Group == "" {
			config.APIPath = "/api"
		}
		// Generated clients prefer protobuf too, for the types that have it.
		if _, hasProtobuf := example.(interface{ Unmarshal([]byte) error }); hasProtobuf && config.ContentType == "" &&
			config.AcceptContentTypes == "" {
			config.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
		}
		client, err := rest.RESTClientForConfigAndClient(config, r.httpClient)
		return mapping, cache.NewFilteredListWatchFromClient(client, mapping.Resource.Resource,
			selection.namespaceOf(mapping), selection.apply), err
	}
}

// ShardOnly returns an indexer that shows the replica's own namespaces alone, for a lister whose reads should cost
// nothing, such as one that metrics are collected from. It takes an indexer of a sharded factory, and returns any other
// as it is.
func ShardOnly(indexer cache.Indexer) cache.Indexer {
	if sharded, ok := indexer.(interface{ ShardOnly() cache.Indexer }); ok {
		return sharded.ShardOnly()
	}
	return indexer
}
