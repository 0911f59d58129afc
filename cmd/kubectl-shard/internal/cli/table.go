package cli

import (
	"context"
	"encoding/json"
	"fmt"
	"sync/atomic"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"
)

// cellsField is where an object carries its row of the server's table.
const cellsField = "kubectl-shard.cells"

// tableSource asks the server for the table that kubectl prints, and presents each
// row as its object, so that rows are filtered and followed like any other objects.
type tableSource struct {
	collection
	client  *rest.RESTClient
	include metav1.IncludeObjectPolicy
	columns atomic.Pointer[[]metav1.TableColumnDefinition]
}

func newTableSource(c collection, wholeObjects bool) (*tableSource, error) {
	scheme := runtime.NewScheme()
	metav1.AddToGroupVersion(scheme, c.Resource.GroupVersion())
	metav1.AddToGroupVersion(scheme, metav1.Unversioned)
	if err := metav1.AddMetaToScheme(scheme); err != nil {
		return nil, err
	}
	config := rest.CopyConfig(c.config)
	config.GroupVersion, config.APIPath, config.NegotiatedSerializer = new(c.Resource.GroupVersion()),
		"/apis", serializer.NewCodecFactory(scheme).WithoutConversion()
	if c.Resource.Group == "" {
		config.APIPath = "/api"
	}
	t := &tableSource{collection: c, include: metav1.IncludeMetadata}
	if wholeObjects {
		t.include = metav1.IncludeObject
	}
	var err error
	t.client, err = rest.RESTClientFor(config)
	return t, err
}

func (t *tableSource) request(options metav1.ListOptions) *rest.Request {
	return t.client.Get().NamespaceIfScoped(t.namespace, t.namespace != "").Resource(t.Resource.Resource).
		SpecificallyVersionedParams(&options, metav1.ParameterCodec, metav1.SchemeGroupVersion).
		Param("includeObject", string(t.include)).SetHeader("Accept", "application/json;as=Table;v=v1;g=meta.k8s.io")
}

func (t *tableSource) objectsOf(table *metav1.Table) ([]unstructured.Unstructured, error) {
	if len(table.ColumnDefinitions) > 0 {
		t.columns.Store(&table.ColumnDefinitions)
	}
	objects := make([]unstructured.Unstructured, len(table.Rows))
	for i, row := range table.Rows {
		if err := objects[i].UnmarshalJSON(row.Object.Raw); err != nil {
			return nil, fmt.Errorf("a row of the server's table has no object: %w", err)
		}
		objects[i].Object[cellsField] = row.Cells
	}
	return objects, nil
}

func (t *tableSource) ListWithContext(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
	var table metav1.Table
	if err := t.request(options).Do(ctx).Into(&table); err != nil {
		return nil, err
	}
	list := &unstructured.UnstructuredList{}
	metadata, err := json.Marshal(map[string]metav1.ListMeta{"metadata": table.ListMeta})
	if err == nil {
		err = json.Unmarshal(metadata, &list.Object)
	}
	if err == nil {
		list.Items, err = t.objectsOf(&table)
	}
	return list, err
}

func (t *tableSource) WatchWithContext(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	stream, err := t.request(options).Watch(ctx)
	if err != nil {
		return nil, err
	}
	return watch.Filter(stream, func(event watch.Event) (watch.Event, bool) {
		table, ok := event.Object.(*metav1.Table)
		if !ok {
			return event, true
		}
		objects, err := t.objectsOf(table)
		switch {
		case event.Type == watch.Bookmark:
			event.Object = &metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{ResourceVersion: table.ResourceVersion}}
		case err != nil || len(objects) != 1:
			event = watch.Event{
				Type:   watch.Error,
				Object: &metav1.Status{Status: metav1.StatusFailure, Message: "a watch event is not one row of a table"},
			}
		default:
			event.Object = &objects[0]
		}
		return event, true
	}), nil
}

// tableOf is the reverse of objectsOf.
func (t *tableSource) tableOf(objects []runtime.Object) *metav1.Table {
	table := &metav1.Table{}
	if columns := t.columns.Load(); columns != nil {
		table.ColumnDefinitions = *columns
	}
	for _, obj := range objects {
		cells, _ := obj.(*unstructured.Unstructured).Object[cellsField].([]any)
		row := metav1.TableRow{Object: runtime.RawExtension{Object: obj}}
		for _, cell := range cells {
			if text, ok := cell.(string); ok {
				cell = plain(text)
			}
			row.Cells = append(row.Cells, cell)
		}
		table.Rows = append(table.Rows, row)
	}
	return table
}
